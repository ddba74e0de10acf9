// Windows of consecutive steps of one episode, as (rows, width) arrays.
#pragma once

#include "store/store.h"

namespace replaybank {

struct Windows {
  size_t rows, width;
  int64_t* ids;    // kPadding after a window's last step
  float* rewards;  // 0 for padding
  uint8_t* stops;  // whether nothing bootstraps from the step
};

// Fills each row with its start and that step's successors. With `for_targets`, a window stops
// before a truncated step whose successor is unknown. Precondition: the starts are held.
void follow(const Store& store, const int64_t* starts, bool for_targets, const Windows& windows);

// Folds each window up to its first stop, taking at most `most` steps: the id of the last step
// taken, the discounted sum of the rewards, and the discount of what follows.
void fold(const Windows& windows, double gamma, size_t most, int64_t* lasts, float* rewards,
          float* discounts);

}  // namespace replaybank
