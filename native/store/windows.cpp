#include "store/windows.h"

#include <algorithm>

#include "bytes.h"

namespace replaybank {

constexpr size_t kMissesInFlight = 48;

// All rows advance together, so that their cache misses overlap. A few long rows cannot keep the
// memory busy that way, so there the steps further on are guessed, as if evenly spaced.
void follow(const Store& store, const int64_t* starts, bool for_targets, const Windows& windows) {
  const size_t rows = windows.rows, width = windows.width;
  int64_t* __restrict ids = windows.ids;
  float* __restrict rewards = windows.rewards;
  uint8_t* __restrict stops = windows.stops;
  if (rows == 0 || width == 0) return;
  const size_t ahead = kMissesInFlight / rows + 1;
  auto fetch = [&](int64_t id) {
    if (id < store.next_id()) prefetch(&store.head(id), offsetof(Head, episode));
  };
  for (size_t row = 0; row < rows; ++row) fetch(ids[row * width] = starts[row]);
  for (size_t column = 0; column < width; ++column) {
    for (size_t at = column; at < rows * width; at += width) {
      Head head = ids[at] == kPadding ? Head{} : store.head(ids[at]);
      if (for_targets && column > 0 && head.end() == End::TruncatedBlind) {
        ids[at] = kPadding;
        head = {};
      }
      rewards[at] = head.reward;
      stops[at] = is_terminated(head.end()) || is_blind(head.end());
      if (column + 1 == width) continue;
      ids[at + 1] = head.has_successor() ? ids[at] + head.link : kPadding;
      if (head.has_successor() && column + ahead < width) fetch(ids[at] + head.link * ahead);
    }
  }
}

void fold(const Windows& windows, double gamma, size_t most, int64_t* lasts, float* rewards,
          float* discounts) {
  for (size_t row = 0; row < windows.rows; ++row) {
    double sum = 0, discount = 1;
    int64_t last = kPadding;
    for (size_t at = row * windows.width, end = at + std::min(most, windows.width); at < end;
         ++at) {
      if (windows.ids[at] == kPadding) break;
      last = windows.ids[at];
      sum += discount * windows.rewards[at];
      discount *= gamma;
      if (windows.stops[at]) {
        discount = 0;
        break;
      }
    }
    lasts[row] = last;
    rewards[row] = static_cast<float>(sum);
    discounts[row] = static_cast<float>(discount);
  }
}

}  // namespace replaybank
