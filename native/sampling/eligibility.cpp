#include "sampling/eligibility.h"

#include <algorithm>

namespace replaybank {

void Eligibility::catch_up() {
  if (is_current()) return;
  if (history_ != store.history()) start_over();
  const bool was_cut = store.cuts() != seen_cuts_;
  if (rule.run > 0) streams_.catch_up();
  drop_old();
  drop_broken_episodes();
  drop_orphans();
  if ((was_cut && rule.waits_for_end()) || waiting_.size() > sweep_at_) promote_all();
  for (int64_t id = first_unseen(); id < store.next_id(); ++id) admit(id);
  if (priorities) priorities->tree.commit();
  seen_first_ = store.first_id();
  seen_next_ = store.next_id();
  seen_cuts_ = store.cuts();
}

bool Eligibility::serves(int64_t id) {
  if (!store.holds(id)) return false;
  if (is_current() && slots.contains(store.slot_of(id))) return true;
  if (rule.run > 0) streams_.catch_up();
  const Head& head = store.head(id);
  const Episode& episode = store.episodes()[head.episode];
  const int64_t time = episode.time_of(head);
  return rule.serves(episode, time) && has_run(head.episode, time);
}

// After a restore, the same ids can stand for other steps.
void Eligibility::start_over() {
  const auto capacity = static_cast<size_t>(store.capacity());
  slots = SlotSet(capacity);
  if (priorities) priorities->start_over(capacity);
  waiting_.clear();
  starts_.clear();
  oldest_ = {};
  seen_first_ = seen_next_ = 0;
  history_ = store.history();
}

const Episode* Eligibility::episode_of(const Mark& mark) const {
  if (mark.record >= store.episodes().extent()) return nullptr;
  const Episode& episode = store.episodes()[mark.record];
  return episode.serial == mark.serial && episode.held > 0 ? &episode : nullptr;
}

bool Eligibility::admits(int64_t id, uint32_t record, int64_t time) const {
  return rule.serves(store.episodes()[record], time) && rule.covers(time) &&
         has_run(record, time) && id >= first_in_range() && id < rule.earliest &&
         (!passing || passing->contains(store.slot_of(id)));
}

void Eligibility::filter(int64_t id, bool passes) {
  const size_t slot = store.slot_of(id);
  const Head& head = store.head_at(slot);
  const Episode& episode = store.episodes()[head.episode];
  passing->set(slot, passes);
  set(slot, admits(id, head.episode, episode.time_of(head)));
}

void Eligibility::set(size_t slot, bool eligible) {
  if (slots.contains(slot) == eligible) return;
  slots.set(slot, eligible);
  if (priorities) priorities->set_eligible(slot, eligible);
}

// In a full ring each evicted step's slot has a new step, and admit() deals with it.
void Eligibility::drop_old() {
  const int64_t first = std::max({seen_first_, seen_next_ - rule.newest,
                                  store.size() == store.capacity() ? store.first_id() : 0});
  for (int64_t id = first; id < std::min(first_in_range(), seen_next_); ++id) {
    set(static_cast<size_t>(id % store.capacity()), false);
  }
}

void Eligibility::drop_broken_episodes() {
  for (; !starts_.empty() && starts_.front().id < store.first_id(); starts_.pop_front()) {
    const Episode* episode = episode_of(starts_.front());
    if (!episode) continue;
    for (int64_t id = episode->oldest_id; id < seen_next_; id += store.head(id).link) {
      if (episode->time_of(store.head(id)) >= rule.within) break;
      set(store.slot_of(id), false);
      if (!store.head(id).has_successor()) break;
    }
  }
}

// The steps whose predecessors have been evicted. Those not seen before are left to admit().
void Eligibility::drop_orphans() {
  while (!oldest_.empty() && oldest_.top().id < store.first_id()) {
    Mark mark = oldest_.top();
    oldest_.pop();
    const Episode* episode = episode_of(mark);
    if (!episode || episode->oldest_id >= seen_next_) continue;
    mark.id = episode->oldest_id;
    set(store.slot_of(mark.id), false);
    oldest_.push(mark);
  }
}

void Eligibility::admit(int64_t id) {
  const size_t slot = store.slot_of(id);
  const Head& head = store.head_at(slot);
  const Episode& episode = store.episodes()[head.episode];
  const int64_t time = episode.time_of(head);
  const bool eligible = admits(id, head.episode, time);
  slots.set(slot, eligible);
  if (priorities) priorities->admit(slot, eligible);

  const Mark mark{id, episode.serial, head.episode};
  if (rule.needs_whole && time == 0) starts_.push_back(mark);
  if (rule.needs_previous && id == episode.oldest_id) oldest_.push(mark);
  if (!rule.waits()) return;
  if (rule.run > 0 && id == episode.last_id) promote_before(head.episode);
  const auto entry = waiting_.find(head.episode);
  if (entry != waiting_.end()) {
    if (entry->second.serial == episode.serial && promote(entry->second)) return;
    waiting_.erase(entry);
  }
  if ((episode.open() && !rule.ready(episode, time)) || !has_run(head.episode, time)) {
    waiting_.emplace(head.episode, mark);
  }
}

// Admits the marked step and its successors as far as they are ready, and moves the mark along.
// Returns whether the mark's step is still waiting. Steps not seen before are left to admit().
bool Eligibility::promote(Mark& mark) {
  const Episode* episode = episode_of(mark);
  if (!episode) return false;
  for (mark.id = std::max(mark.id, episode->oldest_id);;) {
    const Head& head = store.head(mark.id);
    const int64_t time = episode->time_of(head);
    if (!rule.ready(*episode, time)) return episode->open();
    if (!has_run(mark.record, time)) return true;
    if (mark.id >= seen_next_) return false;
    set(store.slot_of(mark.id), admits(mark.id, mark.record, time));
    if (!head.has_successor()) return false;
    mark.id += head.link;
  }
}

// The episodes that wait for their stream to grow are its last few.
void Eligibility::promote_before(uint32_t record) {
  while ((record = streams_.previous(record)) != kNoRecord) {
    const auto entry = waiting_.find(record);
    if (entry == waiting_.end()) return;
    if (!promote(entry->second)) waiting_.erase(entry);
  }
}

void Eligibility::promote_all() {
  for (auto entry = waiting_.begin(); entry != waiting_.end();) {
    entry = promote(entry->second) ? std::next(entry) : waiting_.erase(entry);
  }
  sweep_at_ = 2 * waiting_.size() + 64;
}

}  // namespace replaybank
