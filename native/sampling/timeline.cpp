#include "sampling/timeline.h"

#include <algorithm>
#include <utility>

#include "bytes.h"

namespace replaybank {

void Timeline::catch_up() {
  if (std::exchange(history_, store.history()) != store.history()) {
    tracks_.clear();
    seen_next_ = 0;
  }
  tracks_.resize(std::max<size_t>(tracks_.size(), store.episodes().extent()));
  for (int64_t id = std::max(seen_next_, store.first_id()); id < store.next_id();
       seen_next_ = ++id) {
    const Head& head = store.head(id);
    const Episode& episode = store.episodes()[head.episode];
    const int64_t time = episode.time_of(head);
    Track& track = tracks_[head.episode];
    if (track.serial != episode.serial || track.first_time + std::ssize(track.slots) != time) {
      track = {episode.serial, time, {}};
      track.slots.reserve(static_cast<size_t>(episode.length - time));
    }
    // An episode can outlast the ring, so its evicted part is dropped once it is the larger.
    const int64_t evicted = episode.oldest_time() - track.first_time;
    if (evicted > std::ssize(track.slots) / 2) {
      track.slots.erase(track.slots.begin(), track.slots.begin() + evicted);
      track.first_time += evicted;
    }
    track.slots.push_back(static_cast<uint32_t>(store.slot_of(id)));
  }
}

void Timeline::preceding(std::span<const int64_t> ids, size_t width, int64_t* found) {
  catch_up();
  for (int64_t id : ids) {
    const Head& head = store.head(id);
    const Episode& episode = store.episodes()[head.episode];
    const int64_t end = episode.time_of(head);
    for (int64_t time = end - static_cast<int64_t>(width); time < end; ++time) {
      *found++ = time < episode.oldest_time() ? kPadding : store.id_at(slot_at(head.episode, time));
    }
  }
}

void Timeline::ahead(std::span<const int64_t> ids, const int64_t* gaps, int64_t* found) {
  catch_up();
  for (size_t i = 0; i < ids.size(); ++i) {
    found[i] = kPadding;
    if (ids[i] == kPadding) continue;
    const Head& head = store.head(ids[i]);
    const Episode& episode = store.episodes()[head.episode];
    const int64_t time = episode.time_of(head);
    const int64_t gap = std::clamp<int64_t>(gaps[i], 0, episode.length - 1 - time);
    found[i] = store.id_at(slot_at(head.episode, time + gap));
  }
}

// Each pass asks for what the next one reads.
void Timeline::goals(std::span<const int64_t> ids, Strategy strategy, Random& random,
                     int64_t* found) {
  catch_up();
  for (int64_t id : ids) prefetch(&store.head(id), sizeof(Head));
  for (int64_t id : ids) {
    prefetch(&store.episodes()[store.head(id).episode], sizeof(Episode));
    prefetch(&tracks_[store.head(id).episode], sizeof(Track));
  }
  std::vector<const uint32_t*> slots(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    const Head& head = store.head(ids[i]);
    const Episode& episode = store.episodes()[head.episode];
    const int64_t end = episode.length - is_next_unknown(episode.end);
    int64_t begin = strategy == Strategy::Future ? episode.time_of(head) : episode.oldest_time();
    if (begin >= end) continue;
    if (strategy == Strategy::Final) begin = end - 1;
    prefetch(slots[i] = &slot_at(head.episode, begin + random.below(end - begin)));
  }
  for (const uint32_t* slot : slots) *found++ = slot ? store.id_at(*slot) : kPadding;
}

}  // namespace replaybank
