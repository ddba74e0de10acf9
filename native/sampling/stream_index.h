// The order of each stream's episodes. The store links steps only within an episode, so samplers
// whose rows run on keep this index, at a few words an episode.
#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "store/store.h"

namespace replaybank {

// Precondition of the queries: it has caught up, and the record's episode has a step held.
class StreamIndex {
 public:
  explicit StreamIndex(const Store& store) : store_(store) {}
  StreamIndex(StreamIndex&&) = default;  // a copy would point into the original

  void catch_up();

  // The first step of the stream's next episode, or kPadding.
  int64_t next_start(uint32_t record) const { return entries_[record].next_start; }
  // The record of the stream's previous episode if a step of that is held, or kNoRecord.
  uint32_t previous(uint32_t record) const {
    const Key& key = entries_[record].previous;
    return is_held(key) ? key.record : kNoRecord;
  }
  // The number of the stream's steps and final observations, from this step on.
  int64_t timesteps_from(uint32_t record, int64_t time) const {
    const Entry& entry = entries_[record];
    return end_of(entry.latest->record) - entry.offset - time;
  }

 private:
  struct Key {
    uint32_t record = kNoRecord;
    int64_t serial = -1;
  };
  struct Entry {
    int64_t next_start = kPadding;
    int64_t offset = 0;  // of its first step among the stream's timesteps
    Key previous;
    const Key* latest = nullptr;  // in latest_
  };

  bool is_held(const Key& key) const {
    const Episodes& episodes = store_.episodes();
    return key.record < episodes.extent() && episodes[key.record].serial == key.serial &&
           episodes[key.record].held > 0;
  }
  int64_t end_of(uint32_t record) const {
    const Episode& episode = store_.episodes()[record];
    return entries_[record].offset + episode.length + !episode.open();
  }

  const Store& store_;
  int64_t seen_next_ = 0, history_ = 0;
  std::vector<Entry> entries_;                         // by record
  std::map<std::pair<int64_t, int64_t>, Key> latest_;  // by writer and stream
  size_t sweep_at_ = 0;  // the size of latest_ that calls for a clean-up
};

}  // namespace replaybank
