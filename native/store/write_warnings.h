// Watches the writes for the usual slips in an environment loop, and warns of each once.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>

namespace replaybank {

enum WriteWarning { kMostStepsCut, kAliasedObservations, kRestartsAtFinal, kStacksDoNotShift };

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
};

class WriteWarnings {
 public:
  void note_step(bool cut_previous) {
    note_if_usual(cut_previous && !muted, cut_lead_, kMostStepsCut);
  }
  void note_continued(size_t steps) { cut_lead_ -= std::min<size_t>(cut_lead_, steps); }
  void note_stack(bool shifts) { note_if_usual(!shifts, unshifted_lead_, kStacksDoNotShift); }

  // Small discrete spaces repeat an observation by chance, so only an unbroken run counts.
  void note_episode_start(bool at_previous_final) {
    restarts_ = at_previous_final && !muted ? restarts_ + 1 : 0;
    if (restarts_ == kRestarts) note(kRestartsAtFinal);
  }

  void note(WriteWarning warning) {
    if (muted && warning != kStacksDoNotShift) return;
    fresh_ |= (1u << warning) & ~seen_;
    seen_ |= 1u << warning;
  }

  // A bit for each warning that is due and has not been given before.
  unsigned take_fresh() { return std::exchange(fresh_, 0); }

  bool muted = false;  // while steps are copied in, since the advice is about an environment loop

 private:
  // The lead of the bad cases over the others climbs only while most are bad.
  void note_if_usual(bool bad, unsigned& lead, WriteWarning warning) {
    if (!bad) {
      lead -= lead > 0;
    } else if (++lead == kLead) {
      lead = 0;
      note(warning);
    }
  }

  static constexpr unsigned kLead = 16, kRestarts = 5;
  unsigned cut_lead_ = 0, unshifted_lead_ = 0, restarts_ = 0, seen_ = 0, fresh_ = 0;
};

}  // namespace replaybank
