// The steps that a rule and a filter admit, and their priorities. It catches up with the store when
// asked, at a cost in proportion to what was written since, so writers never pay for samplers.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <queue>
#include <unordered_map>
#include <vector>

#include "sampling/priorities.h"
#include "sampling/rule.h"
#include "sampling/slot_set.h"
#include "sampling/stream_index.h"
#include "store/store.h"

namespace replaybank {

class Eligibility {
 public:
  Eligibility(const Store& store, const Rule& rule)
      : store(store), rule(rule), slots(static_cast<size_t>(store.capacity())), streams_(store) {}

  void catch_up();
  // Whether the step is held and has a row, whatever the selector and the filter say.
  bool serves(int64_t id);
  // The oldest held step that catch_up() has yet to see.
  int64_t first_unseen() const {
    return std::max(history_ == store.history() ? seen_next_ : 0, store.first_id());
  }

  // The oldest held step that the rule's `newest` leaves.
  int64_t first_in_range() const {
    return std::max(store.first_id(), store.next_id() - rule.newest);
  }
  // Records the filter's verdict on a held step. It needs catch_up() before, and a commit of the
  // priorities after.
  void filter(int64_t id, bool passes);

  const Store& store;
  const Rule rule;
  SlotSet slots;
  std::optional<Priorities> priorities;  // to be set before the first catch_up()
  std::optional<SlotSet> passing;  // a new step has its slot's old verdict until it gets its own

 private:
  // A step, with the means to tell whether its record has since gone to another episode.
  struct Mark {
    int64_t id, serial;
    uint32_t record;

    bool operator>(const Mark& other) const { return id > other.id; }
  };

  bool is_current() const {
    return history_ == store.history() && seen_next_ == store.next_id() &&
           seen_first_ == store.first_id() && seen_cuts_ == store.cuts();
  }
  const Episode* episode_of(const Mark& mark) const;
  bool has_run(uint32_t record, int64_t time) const {
    return rule.run == 0 || streams_.timesteps_from(record, time) >= rule.run;
  }
  bool admits(int64_t id, uint32_t record, int64_t time) const;
  void set(size_t slot, bool eligible);
  void start_over();
  void drop_old();
  void drop_broken_episodes();
  void drop_orphans();
  void admit(int64_t id);
  bool promote(Mark& mark);
  void promote_before(uint32_t record);
  void promote_all();

  int64_t seen_first_ = 0, seen_next_ = 0, seen_cuts_ = 0, history_ = 0;
  std::unordered_map<uint32_t, Mark> waiting_;  // by record: the first step that may yet be ready
  size_t sweep_at_ = 0;                         // the size of waiting_ that calls for a clean-up
  std::deque<Mark> starts_;                     // first steps, if the rule needs whole episodes
  // Each episode's oldest step, if the rule needs previous steps.
  std::priority_queue<Mark, std::vector<Mark>, std::greater<>> oldest_;
  StreamIndex streams_;  // followed only if the rule has a run
};

}  // namespace replaybank
