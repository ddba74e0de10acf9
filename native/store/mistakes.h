// Watches the writes for the usual mistakes, and reports each once.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

namespace replaybank {

// The values are bits, and are mirrored in _store/mistakes.py.
enum Mistake : unsigned {
  kMostStepsCut = 1,
  kAliasedObservations = 2,
  kRestartsAtFinal = 4,
  kStacksDoNotShift = 8,
};

class Mistakes {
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

  void note(Mistake mistake) {
    if (muted && mistake != kStacksDoNotShift) return;
    fresh_ |= mistake & ~seen_;
    seen_ |= mistake;
  }

  unsigned take_fresh() { return std::exchange(fresh_, 0); }

  bool muted = false;  // while a file is loaded, for which the cures would be wrong

 private:
  // The lead of the bad cases over the others climbs only while most are bad.
  void note_if_usual(bool bad, unsigned& lead, Mistake mistake) {
    if (!bad) {
      lead -= lead > 0;
    } else if (++lead == kLead) {
      lead = 0;
      note(mistake);
    }
  }

  static constexpr unsigned kLead = 16, kRestarts = 5;
  unsigned cut_lead_ = 0, unshifted_lead_ = 0, restarts_ = 0, seen_ = 0, fresh_ = 0;
};

}  // namespace replaybank
