#include "store/windows.h"

#include <algorithm>

#include "bytes.h"

namespace replaybank {

#ifndef FL
#define FL 32
#endif
constexpr size_t kMissesInFlight = FL;

// All rows advance together, so that their cache misses overlap. A few long rows cannot keep the
// memory busy that way, so there the steps further on are guessed, as if evenly spaced.
void follow(const Store& store, const int64_t* starts, bool for_targets, const Windows& windows) {
  const size_t count = windows.rows, width = windows.width;
  int64_t* __restrict ids = windows.ids;
  float* __restrict rewards = windows.rewards;
  uint8_t* __restrict stops = windows.stops;
  if (count == 0 || width == 0) return;
  const Store::Rows rows = store.rows();
  const int64_t next_id = store.next_id();
  const size_t ahead = kMissesInFlight / count + 1;
  auto ask = [&](int64_t id) { __builtin_prefetch(&rows.head(id)); };
  for (size_t row = 0; row < count; ++row) ids[row * width] = starts[row];
  for (size_t row = 0; row < std::min(count, kMissesInFlight); ++row) ask(starts[row]);
  for (size_t column = 0; column < width; ++column) {
    for (size_t row = 0, at = column; row < count; ++row, at += width) {
      if (column == 0 && row + kMissesInFlight < count) ask(starts[row + kMissesInFlight]);
      const int64_t id = ids[at];
      Head head = id == kPadding ? Head{} : rows.head(id);
      if (head.link <= 0 && for_targets && column > 0 && head.end() == End::TruncatedBlind) {
        ids[at] = kPadding;
        head = {};
      }
      rewards[at] = head.reward;
      stops[at] = head.link < static_cast<int32_t>(End::Truncated);
      if (column + 1 == width) continue;
      ids[at + 1] = head.has_successor() ? id + head.link : kPadding;
      const int64_t guess = id + head.link * static_cast<int64_t>(ahead);
      if (head.has_successor() && column + ahead < width && guess < next_id) ask(guess);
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
