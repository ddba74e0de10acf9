#include "store/windows.h"

#include <algorithm>

#include "bytes.h"

namespace replaybank {

constexpr size_t kMissesInFlight = 48;

// All rows advance together, so that their cache misses overlap. A few long rows cannot keep the
// memory busy that way, so there the steps further on are guessed, as if evenly spaced.
void follow(const Store& store, const int64_t* starts, bool for_targets, const Windows& windows) {
  const auto [count, width, ids, rewards, stops] = windows;
  if (count == 0 || width == 0) return;
  const Store::Rows rows = store.rows();
  const int64_t next_id = store.next_id();
  const size_t ahead = kMissesInFlight / count + 1;
  // A start's whole row will be gathered, and costs little more to fetch with its head.
  for (size_t row = 0; row < count; ++row) {
    prefetch(rows.at(rows.slot_of(ids[row * width] = starts[row])), rows.row_bytes);
  }
  for (size_t column = 0; column < width; ++column) {
    for (size_t at = column; at < count * width; at += width) {
      const int64_t id = ids[at];
      Head head = id == kPadding ? Head{} : rows.head(id);
      if (for_targets && column > 0 && head.end() == End::TruncatedNextUnknown) {
        ids[at] = kPadding;
        head = {};
      }
      rewards[at] = head.reward;
      stops[at] = is_terminated(head.end()) || is_next_unknown(head.end());
      if (column + 1 == width) {
        // A target's next_obs leads that row.
        if (for_targets && head.has_successor()) {
          prefetch(rows.at(rows.slot_of(id + head.link)), rows.head_offset + 1);
        }
        continue;
      }
      ids[at + 1] = head.has_successor() ? id + head.link : kPadding;
      const int64_t guess = id + head.link * static_cast<int64_t>(ahead);
      if (head.has_successor() && column + ahead < width && guess < next_id) {
        prefetch_line(&rows.head(guess));
      }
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
