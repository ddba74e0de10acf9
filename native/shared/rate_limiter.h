// Keeps samples in proportion to steps: steps earn samples, draws spend them, and the side ahead
// waits. A call is admitted by the balance before it, whatever its size, so one side can always go
// on.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace replaybank {

struct RateLimiter {
  struct State {
    double balance = 0;  // samples that are due
    bool closed = false;
    uint8_t misses = 0;  // times that a sampler has found nothing eligible since the last draw
  };

  bool limited() const { return samples_per_step > 0; }
  bool warm(int64_t size) const { return size >= min_size; }
  bool admits_write(int64_t size) const { return state.balance <= tolerance || !warm(size); }
  bool admits_draw(int64_t size) const {
    return !state.closed && (state.balance >= -tolerance || !limited()) && warm(size);
  }

  // Those that only bring the size up to min_size earn nothing.
  void note_write(int64_t size_before, int64_t steps) {
    const int64_t earning = steps - std::clamp<int64_t>(min_size - size_before, 0, steps);
    state.balance += samples_per_step * static_cast<double>(earning);
  }

  void close() { state.closed = true; }
  void note_draw(size_t rows) {
    state.balance -= static_cast<double>(rows);
    state.misses = 0;
  }
  // When no sampler is drawing, only more steps can help, so the writers must not wait.
  void note_nothing_eligible() {
    state.misses += state.misses < kMostMisses;
    if (state.misses == kMostMisses) state.balance = std::min(state.balance, 0.0);
  }

  static constexpr uint8_t kMostMisses = 16;
  double samples_per_step = 0, tolerance = 0;  // the tolerance is in samples
  int64_t min_size = 0;
  State state;
};

}  // namespace replaybank
