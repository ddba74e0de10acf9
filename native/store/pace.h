// The rate limit's account: steps earn samples, draws spend them, and the side ahead waits.
//
// A call is admitted by the balance before it, whatever its size, so one side can always go on.
#pragma once

#include <algorithm>
#include <cstdint>

namespace replaybank {

struct Pace {
  struct State {
    double balance = 0;  // samples that are due
    bool closed = false;
  };

  bool limited() const { return samples_per_step > 0; }
  bool warm(int64_t size) const { return size >= min_size; }
  bool admits_write(int64_t size) const {
    return !state.closed && (state.balance <= tolerance || !limited() || !warm(size));
  }
  bool admits_draw(int64_t size) const {
    return !state.closed && (state.balance >= -tolerance || !limited()) && warm(size);
  }

  // Those that only bring the size up to min_size earn nothing.
  void note_write(int64_t size_before, int64_t steps) {
    const int64_t earning = steps - std::clamp<int64_t>(min_size - size_before, 0, steps);
    state.balance += samples_per_step * static_cast<double>(earning);
  }

  double samples_per_step = 0, tolerance = 0;  // the tolerance is in samples
  int64_t min_size = 0;
  State state;
};

}  // namespace replaybank
