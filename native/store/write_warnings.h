// Watches the writes for the usual slips in an environment loop, and warns of each once.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace replaybank {

enum WriteWarning {
  kMostStepsCut,
  kAliasedObservations,
  kRestartsAtFinal,
  kStacksDoNotShift,
  kTimeoutsTerminated,
};

// By WriteWarning.
inline constexpr std::array kWarningMessages = {
    "most steps are being cut off as truncated, because obs is not the stream's previous "
    "next_obs. If several environments or agents write here, give each its own stream= or use "
    "add_vector; otherwise pass the previous next_obs, unchanged, as obs",
    "obs and next_obs are the same array, so the earlier observation was lost. The environment "
    "changes its observation in place: copy obs before calling step",
    "episodes keep starting at the previous episode's final observation. Either a vector "
    "environment's filler step after a reset is being added (skip it with where=, or use record), "
    "or the reset observation is being passed as next_obs (pass the final observation)",
    "most stacks are being stored whole, because next_obs is not obs shifted by one frame, so "
    "frame_stack saves nothing. Check its count, and give the axis as in frame_stack=(4, -1)",
    "truncated steps keep arriving with terminated set too, so they are stored as terminations and "
    "nothing bootstraps from them. If terminated is a `done` for both kinds of end, pass done and "
    "not truncated; if they did terminate, pass truncated as false",
};

// Tells whether most steps are bad. One event can spoil a step of every stream at once, so the lead
// of the bad steps over the others must grow with the number of streams that have a share in it.
class MostSteps {
 public:
  void note_good(int64_t steps) { lead_ = std::max<int64_t>(lead_ - steps, 0); }

  // `previous_id` is that of the same stream's step before, or negative.
  bool note_bad(int64_t id, int64_t previous_id) {
    if (lead_++ == 0) {
      since_id_ = id;
      needed_ = kLead;
    } else if (previous_id < since_id_) {
      needed_ += kLeadPerStream;
    }
    return lead_ >= needed_;
  }

 private:
  static constexpr int64_t kLead = 16, kLeadPerStream = 2;
  int64_t lead_ = 0, needed_ = 0, since_id_ = 0;
};

// Tells whether nearly all cases are bad, as after a slip. Chance alone makes runs of bad cases
// too, so a good one outweighs many.
class NearlyAll {
 public:
  void note(bool bad) { score_ = std::clamp(score_ + (bad ? 1 : -kGoodWeight), -kMost, kMost); }
  bool reaches(int cases) const { return score_ >= cases; }

 private:
  static constexpr int kGoodWeight = 20, kMost = 200;
  int score_ = 0;
};

class WriteWarnings {
 public:
  void note_continued(size_t steps) { cuts_.note_good(static_cast<int64_t>(steps)); }

  void note_cut(int64_t id, int64_t previous_id) {
    if (!muted && !aliased && cuts_.note_bad(id, previous_id)) set_due(kMostStepsCut, true);
  }

  void note_aliased() {
    if (!muted) set_due(kAliasedObservations, true);
  }

  void note_episode_start(bool at_previous_final) {
    if (muted) return;
    restarts_.note(at_previous_final);
    set_due(kRestartsAtFinal, restarts_.reaches(kRestarts));
  }

  void note_stack(size_t field, bool shifts, int64_t id, int64_t previous_id) {
    MostSteps& unshifted = unshifted_[field % unshifted_.size()];
    if (shifts) return unshifted.note_good(1);
    if (unshifted.note_bad(id, previous_id)) set_due(kStacksDoNotShift, true);
  }

  // `done` does no harm as `truncated`, and that sets both flags too. It is ruled out by a step
  // that is only terminated, or by the episodes all being as long as any, as at a time limit.
  void note_end(bool terminated, bool truncated, int64_t length) {
    if (muted) return;
    longest_ = std::max(longest_, length);
    terminated_alone_ |= !truncated;
    if (truncated) both_flags_.note(terminated);
    if (truncated) at_limit_.note(length == longest_);
    set_due(kTimeoutsTerminated,
            both_flags_.reaches(kTimeouts) && (terminated_alone_ || at_limit_.reaches(1)));
  }

  // A bit for each warning that is due and has not been given before.
  unsigned take_fresh() {
    given_ |= fresh_;
    return std::exchange(fresh_, 0);
  }

  bool muted = false;    // while steps are copied in, since the advice is about an environment loop
  bool aliased = false;  // whether this write's obs and next_obs are the same arrays

 private:
  // The later steps of a write can withdraw what its first ones suggested.
  void set_due(WriteWarning warning, bool due) {
    fresh_ = (due ? fresh_ | 1u << warning : fresh_ & ~(1u << warning)) & ~given_;
  }

  static constexpr int kRestarts = 5, kTimeouts = 8;
  unsigned fresh_ = 0, given_ = 0;
  MostSteps cuts_;
  NearlyAll restarts_, both_flags_, at_limit_;
  int64_t longest_ = 0;
  bool terminated_alone_ = false;
  std::array<MostSteps, 16> unshifted_;  // by field
};

}  // namespace replaybank
