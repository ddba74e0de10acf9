// Returns and advantages, in one pass from the newest step to the oldest. A successor always has
// the larger id, so it is done first however the streams interleave.
#pragma once

#include <span>

#include "store/store.h"

namespace replaybank {

// The arrays are aligned with the held ids from `first_id` on. Later steps are left out, as if they
// had not been written yet.
struct Scan {
  int64_t first_id;
  std::span<float> out;
  double gamma;
  const float* rewards;      // null: as stored
  const float* values;       // of obs; null for returns that only sum what was seen
  const float* next_values;  // of next_obs
  const uint8_t* included;   // null: all; the others are left out as later steps are
};

// Reads next_values only at a scan's last step of an episode, and values only where next_obs is
// unknown.
void scan_returns(const Store& store, const Scan& scan);
// With `chained`, a successor's value serves as next_value, which is read only where there is none.
void scan_advantages(const Store& store, const Scan& scan, double lambda, bool chained);

}  // namespace replaybank
