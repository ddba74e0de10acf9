// Windows of consecutive steps of one episode. Each function takes time in proportion to the steps
// that it visits. Precondition of all: the starts are held.
#pragma once

#include <span>

#include "store/store.h"

namespace replaybank {

// Each start and its successors, up to `most` steps. With `for_targets`, a window stops before a
// truncated step whose successor is unknown.
struct Walk {
  std::span<const int64_t> starts;
  size_t most;
  bool for_targets;
};

// Windows laid end to end.
struct Windows {
  std::span<int64_t> bounds;  // window i is from bounds[i] up to bounds[i + 1]
  int64_t* ids;               // kPadding ends a window early
  float* rewards;
  uint8_t* stops;  // whether nothing bootstraps from the step
};

// By window: the last step taken, the discounted sum of rewards, and the discount of what follows.
struct Folded {
  int64_t* lasts;
  float *rewards, *discounts;
};

// Fills (starts, most) ids, with kPadding after each window's last step.
void follow(const Store& store, const Walk& walk, int64_t* ids);

// Fills the bounds, and then, given those, the windows' other arrays.
void find_bounds(const Store& store, const Walk& walk, std::span<int64_t> bounds);
void fill_windows(const Store& store, const Walk& walk, const Windows& windows);

// Folds each window up to its first stop, taking at most `most` steps.
void fold(const Windows& windows, double gamma, size_t most, const Folded& folded);
// The same for the stored rewards, keeping nothing of the steps on the way.
void fold(const Store& store, const Walk& walk, double gamma, const Folded& folded);
// The same, and fills `ids` as follow() does.
void fold(const Store& store, const Walk& walk, double gamma, const Folded& folded, int64_t* ids);

}  // namespace replaybank
