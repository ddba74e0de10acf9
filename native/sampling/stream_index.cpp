#include "sampling/stream_index.h"

#include <algorithm>

namespace replaybank {

void StreamIndex::catch_up() {
  if (std::exchange(history_, store_.history()) != store_.history()) {
    entries_.clear();
    latest_.clear();
    seen_next_ = 0;
  }
  entries_.resize(std::max<size_t>(entries_.size(), store_.episodes().extent()));
  for (int64_t id = std::max(seen_next_, store_.first_id()); id < store_.next_id();
       seen_next_ = ++id) {
    const uint32_t record = store_.head(id).episode;
    const Episode& episode = store_.episodes()[record];
    if (id != episode.oldest_id) continue;
    // An episode is seen here again only if all that was seen of its stream has been evicted.
    Key& latest = latest_[{episode.writer, episode.stream}];
    const bool follows = latest.record != record && is_held(latest);
    if (follows) entries_[latest.record].next_start = id;
    entries_[record] = {kPadding, follows ? end_of(latest.record) : 0, follows ? latest : Key{},
                        &latest};
    latest = {record, episode.serial};
  }
  if (latest_.size() > sweep_at_) {
    std::erase_if(latest_, [&](const auto& stream) { return !is_held(stream.second); });
    sweep_at_ = 2 * latest_.size() + 64;
  }
}

}  // namespace replaybank
