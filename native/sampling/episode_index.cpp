#include "sampling/episode_index.h"

#include <algorithm>

#include "errors.h"

namespace replaybank {

constexpr int64_t kStepsWorthRebuilding = 4096;  // beyond one for each episode

void EpisodeIndex::starts(std::span<const int64_t> positions, int64_t* found) {
  catch_up();
  const size_t count = finished_->size(), oldest = finished_->rank(store.slot_of(store.first_id()));
  std::ranges::transform(positions, found, [&](uint64_t position) {
    require(position < count, "there is no such episode");
    return static_cast<int64_t>((oldest + position) % count);
  });
  const std::span slots(found, positions.size());
  finished_->select(slots);
  for (int64_t& slot : slots) slot = store.id_at(static_cast<size_t>(slot));
}

void EpisodeIndex::catch_up() {
  const int64_t first = store.first_id(), next = store.next_id();
  const auto episode_of = [&](int64_t id) { return store.episodes()[store.head(id).episode]; };
  if (history_ != store.history() ||
      first - seen_first_ + next - seen_next_ > store.episodes().extent() + kStepsWorthRebuilding) {
    rebuild();
  } else {
    for (int64_t id = seen_first_; id < std::min(first, seen_next_); ++id) {
      const auto slot = static_cast<size_t>(id % store.capacity());
      finished_->set(slot, false);
      open_->set(slot, false);
    }
    for (int64_t id = std::max(first, seen_next_); id < next; ++id) note(episode_of(id));
    // A cut finishes an episode without adding a step.
    const auto whole = static_cast<size_t>(store.whole_episodes());
    for (size_t rank = open_->size(); finished_->size() < whole && rank-- > 0;) {
      auto slot = static_cast<int64_t>(rank);
      open_->select({&slot, 1});
      note(episode_of(store.id_at(static_cast<size_t>(slot))));
    }
  }
  seen_first_ = first;
  seen_next_ = next;
}

void EpisodeIndex::rebuild() {
  history_ = -1;  // in case there is no memory
  finished_.emplace(store.capacity());
  open_.emplace(store.capacity());
  for (uint32_t record = 0; record < store.episodes().extent(); ++record) {
    if (store.episodes()[record].serial >= 0) note(store.episodes()[record]);
  }
  history_ = store.history();
}

void EpisodeIndex::note(const Episode& episode) {
  if (!episode.whole()) return;
  finished_->set(store.slot_of(episode.oldest_id), !episode.open());
  open_->set(store.slot_of(episode.oldest_id), episode.open());
}

}  // namespace replaybank
