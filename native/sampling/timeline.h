// Finds a step by its time in its episode. The store links steps only forwards, so samplers that
// look back or far ahead keep this index, at four bytes a step, and catch it up when asked.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "sampling/random.h"
#include "sampling/stream_index.h"
#include "store/store.h"

namespace replaybank {

enum class Strategy { Future, Final, Episode };

// Precondition of each call: the ids are held.
class Timeline {
 public:
  explicit Timeline(const Store& store) : store(store), streams(store) {}

  // For each id, the `width` steps before it, oldest first; kPadding for those not held.
  void preceding(std::span<const int64_t> ids, size_t width, int64_t* found);
  // For each id, the step `gaps[i]` >= 0 later in its episode, or its newest. Padding stays so.
  void ahead(std::span<const int64_t> ids, const int64_t* gaps, int64_t* found);
  // For each id, a step of its episode whose next_obs is known, or kPadding if there is none.
  void goals(std::span<const int64_t> ids, Strategy strategy, Random& random, int64_t* found);

  const Store& store;
  StreamIndex streams;  // for rows that run on into later episodes

 private:
  struct Track {
    int64_t serial = -1;
    int64_t first_time = 0;
    std::vector<uint32_t> slots;
  };

  void catch_up();
  const uint32_t& slot_at(uint32_t record, int64_t time) const {
    return tracks_[record].slots[static_cast<size_t>(time - tracks_[record].first_time)];
  }

  int64_t seen_next_ = 0, history_ = 0;
  std::vector<Track> tracks_;  // by record
};

}  // namespace replaybank
