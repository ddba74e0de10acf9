// Watches the writes for the usual mistakes, and reports each once.
#pragma once

#include <utility>

namespace replaybank {

// The values are bits, and are mirrored in _store/mistakes.py.
enum Mistake : unsigned { kMostStepsCut = 1, kAliasedObservations = 2, kRestartsAtFinal = 4 };

class Mistakes {
 public:
  // The lead of cut steps over others climbs only while most steps are cut.
  void note_step(bool cut_previous) {
    if (!cut_previous || muted) {
      cut_lead_ -= cut_lead_ > 0;
    } else if (++cut_lead_ >= kCutLead) {
      cut_lead_ = 0;
      note(kMostStepsCut);
    }
  }

  // Small discrete spaces repeat an observation by chance, so only an unbroken run counts.
  void note_episode_start(bool at_previous_final) {
    restarts_ = at_previous_final && !muted ? restarts_ + 1 : 0;
    if (restarts_ == kRestarts) note(kRestartsAtFinal);
  }

  void note(Mistake mistake) {
    if (muted) return;
    fresh_ |= mistake & ~seen_;
    seen_ |= mistake;
  }

  unsigned take_fresh() { return std::exchange(fresh_, 0); }

  bool muted = false;  // while a file is loaded, for which the cures would be wrong

 private:
  static constexpr unsigned kCutLead = 16, kRestarts = 5;
  unsigned cut_lead_ = 0, restarts_ = 0, seen_ = 0, fresh_ = 0;
};

}  // namespace replaybank
