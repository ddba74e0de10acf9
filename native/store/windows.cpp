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
  // A start's whole row will be gathered, and costs little more to fetch with its head.
  for (size_t row = 0; row < rows; ++row) {
    prefetch(store.row(store.slot_of(ids[row * width] = starts[row])), store.layout().row_bytes);
  }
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

void fold(const Windows& windows, double gamma, size_t most, int64_t* __restrict lasts,
          float* __restrict rewards, float* __restrict discounts) {
  const auto [rows, width, ids, step_rewards, stops] = windows;
  const size_t taken = std::min(most, width);
  for (size_t row = 0; row < rows; ++row) {
    double sum = 0, discount = 1;
    int64_t last = kPadding;
    for (size_t at = row * width, end = at + taken; at < end && ids[at] != kPadding; ++at) {
      last = ids[at];
      sum += discount * step_rewards[at];
      discount *= gamma;
      if (stops[at]) [[unlikely]] {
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
