// Which steps a sampler may draw, in terms that cover every view and selector.
#pragma once

#include <array>
#include <cstdint>

#include "store/episodes.h"

namespace replaybank {

constexpr int64_t kUnlimited = int64_t{1} << 62;

struct Rule {
  // How many of an episode's last steps cannot be served, by -End. A step that can be served must
  // stay so as its episode grows and ends.
  std::array<int64_t, kEndCount> excluded_tail{};
  bool needs_whole = false;       // the episode's first step must still be held
  int64_t stride = 1;             // only every stride-th step of an episode
  int64_t within = kUnlimited;    // only this many first steps of an episode
  int64_t newest = kUnlimited;    // only this many of the newest steps
  int64_t earliest = kUnlimited;  // only ids below this
  bool needs_previous = false;    // the episode's step before it, if any, must still be held
  int64_t run = 0;                // its stream must have this many timesteps from it on

  // These two leave `run` to Eligibility, which knows the streams.
  bool ready(const Episode& episode, int64_t time) const {
    return time < episode.length - excluded_tail[-static_cast<int>(episode.end)];
  }
  bool serves(const Episode& episode, int64_t time) const {
    return ready(episode, time) && (!needs_whole || episode.whole()) &&
           (!needs_previous || time == 0 || time > episode.oldest_time());
  }
  bool covers(int64_t time) const { return time < within && (stride == 1 || time % stride == 0); }
  bool waits() const { return excluded_tail[0] > 0 || run > 0; }
  bool waits_for_end() const {
    return run > 0 || excluded_tail[0] > excluded_tail[-static_cast<int>(End::Truncated)];
  }
};

}  // namespace replaybank
