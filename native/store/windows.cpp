#include "store/windows.h"

#include <algorithm>

#include "bytes.h"

namespace replaybank {

// All rows advance together, so that their cache misses overlap.
void follow(const Store& store, const int64_t* starts, bool for_targets, const Windows& windows) {
  const auto [rows, width, ids, rewards, stops] = windows;
  auto place = [&](size_t at, int64_t id) {
    ids[at] = id;
    if (id != kPadding) prefetch(&store.head(id), offsetof(Head, episode));
  };
  if (width == 0) return;
  for (size_t row = 0; row < rows; ++row) place(row * width, starts[row]);
  for (size_t column = 0; column < width; ++column) {
    for (size_t at = column; at < rows * width; at += width) {
      Head head = ids[at] == kPadding ? Head{} : store.head(ids[at]);
      if (for_targets && column > 0 && head.end() == End::TruncatedBlind) {
        ids[at] = kPadding;
        head = {};
      }
      rewards[at] = head.reward;
      stops[at] = is_terminated(head.end()) || is_blind(head.end());
      if (column + 1 < width) place(at + 1, head.has_successor() ? ids[at] + head.link : kPadding);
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
