// The finished episodes that are held whole, in the order of their first steps. It catches up from
// the last id that it saw, so writers pay nothing for it.
#pragma once

#include <optional>
#include <span>

#include "sampling/slot_set.h"
#include "store/store.h"

namespace replaybank {

class EpisodeIndex {
 public:
  explicit EpisodeIndex(const Store& store) : store(store) {}

  // The first id of the episode at each position. Throws if there is none.
  void starts(std::span<const int64_t> positions, int64_t* found);

  const Store& store;

 private:
  void catch_up();
  void rebuild();
  void note(const Episode& episode);

  std::optional<SlotSet> finished_, open_;  // the first slots of whole episodes
  int64_t history_ = -1, seen_first_ = 0, seen_next_ = 0;
};

}  // namespace replaybank
