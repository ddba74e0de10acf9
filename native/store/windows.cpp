#include "store/windows.h"

#include <algorithm>
#include <numeric>

#include "bytes.h"

namespace replaybank {
namespace {

constexpr size_t kMissesInFlight = 48, kRowsAtOnce = 256;

bool stops_at(Head head) { return is_terminated(head.end()) || is_next_unknown(head.end()); }

// Calls visit(row, column, id, head) for each step of the rows from `first`, kRowsAtOnce at most.
// They advance together, so that their cache misses overlap. A few long rows cannot keep the memory
// busy that way, so there the steps further on are guessed, as if evenly spaced.
template <class Visit>
void visit_some(const Store& store, const Walk walk, size_t first, Visit visit) {
  const Store::Rows rows = store.rows();
  const int64_t next_id = store.next_id();
  struct {
    size_t row;
    int64_t id;
  } going[kRowsAtOnce];
  size_t count = std::min(kRowsAtOnce, walk.starts.size() - first);
  for (size_t i = 0; i < count; ++i) {
    going[i] = {first + i, walk.starts[first + i]};
    prefetch(rows.head(going[i].id));
  }
  const size_t ahead = kMissesInFlight / count + 1;
  for (size_t column = 0; column < walk.most && count > 0; ++column) {
    size_t kept = 0;
    for (size_t i = 0; i < count; ++i) {
      const auto [row, id] = going[i];
      const Head head = rows.head(id);
      if (!head.has_successor()) [[unlikely]] {
        const bool is_left_out =
            walk.for_targets && column > 0 && head.end() == End::TruncatedNextUnknown;
        if (!is_left_out) visit(row, column, id, head);
        continue;
      }
      visit(row, column, id, head);
      going[kept++] = {row, id + head.link};
      const int64_t guess = id + head.link * static_cast<int64_t>(ahead);
      if (column + ahead < walk.most) {
        if (guess < next_id) prefetch(rows.head(guess));
      } else if (walk.for_targets && column + 1 == walk.most) {
        // A target's next_obs leads that row.
        prefetch(rows.at(rows.slot_of(id + head.link)), rows.head_offset + 1);
      }
    }
    count = kept;
  }
}

template <class Visit>
void visit_all(const Store& store, const Walk& walk, Visit visit) {
  for (size_t first = 0; first < walk.starts.size(); first += kRowsAtOnce) {
    visit_some(store, walk, first, visit);
  }
}

// In double precision, so that error cannot build up.
struct Sum {
  double reward = 0, discount = 1;
  int64_t last = kPadding;

  void take(int64_t id, float step_reward, bool stops, double gamma) {
    last = id;
    reward += discount * step_reward;
    discount = stops ? 0 : discount * gamma;
  }
  void write(const Folded& folded, size_t row) const {
    folded.lasts[row] = last;
    folded.rewards[row] = static_cast<float>(reward);
    folded.discounts[row] = static_cast<float>(discount);
  }
};

template <class Visit>
void fold_visiting(const Store& store, const Walk& walk, double gamma, const Folded& folded,
                   Visit visit) {
  for (size_t first = 0; first < walk.starts.size(); first += kRowsAtOnce) {
    Sum sums[kRowsAtOnce];
    visit_some(store, walk, first,
               [&sums, first, gamma, visit](size_t row, size_t column, int64_t id, Head head) {
                 sums[row - first].take(id, head.reward, stops_at(head), gamma);
                 visit(row, column, id);
               });
    const size_t count = std::min(kRowsAtOnce, walk.starts.size() - first);
    for (size_t i = 0; i < count; ++i) sums[i].write(folded, first + i);
  }
}

}  // namespace

void follow(const Store& store, const Walk& walk, int64_t* ids) {
  std::fill_n(ids, walk.starts.size() * walk.most, kPadding);
  visit_all(store, walk, [ids, width = walk.most](size_t row, size_t column, int64_t id, Head) {
    ids[row * width + column] = id;
  });
}

void find_bounds(const Store& store, const Walk& walk, std::span<int64_t> bounds) {
  std::ranges::fill(bounds, 0);
  visit_all(store, walk, [=](size_t row, size_t, int64_t, Head) { ++bounds[row + 1]; });
  std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
}

void fill_windows(const Store& store, const Walk& walk, const Windows& windows) {
  visit_all(store, walk, [windows](size_t row, size_t column, int64_t id, Head head) {
    const size_t at = static_cast<size_t>(windows.bounds[row]) + column;
    windows.ids[at] = id;
    windows.rewards[at] = head.reward;
    windows.stops[at] = stops_at(head);
  });
}

void fold(const Windows& windows, double gamma, size_t most, const Folded& folded) {
  const auto [bounds, ids, rewards, stops] = windows;
  for (size_t row = 0; row + 1 < bounds.size(); ++row) {
    Sum sum;
    auto at = static_cast<size_t>(bounds[row]);
    const size_t end = at + std::min(most, static_cast<size_t>(bounds[row + 1]) - at);
    for (; at < end && ids[at] != kPadding; ++at) {
      sum.take(ids[at], rewards[at], stops[at], gamma);
      if (stops[at]) break;
    }
    sum.write(folded, row);
  }
}

void fold(const Store& store, const Walk& walk, double gamma, const Folded& folded) {
  fold_visiting(store, walk, gamma, folded, [](size_t, size_t, int64_t) {});
}

void fold(const Store& store, const Walk& walk, double gamma, const Folded& folded, int64_t* ids) {
  std::fill_n(ids, walk.starts.size() * walk.most, kPadding);
  // The action follows the head, will be gathered, and may reach into the next line.
  const Store::Rows rows = store.rows();
  const size_t reach = std::min(rows.head_offset + kCacheLine, rows.row_bytes - 1);
  fold_visiting(store, walk, gamma, folded,
                [=, width = walk.most](size_t row, size_t column, int64_t id) {
                  ids[row * width + column] = id;
                  prefetch_line(rows.at(rows.slot_of(id)) + reach);
                });
}

}  // namespace replaybank
