#include "sampling/timesteps.h"

#include <algorithm>

#include "bytes.h"

namespace replaybank {
namespace {

constexpr size_t kMissesInFlight = 48, kRowsAtOnce = 256;

// A row's next step, and the entries that are left to fill.
struct Cursor {
  int64_t id;
  size_t at, end;
};

// Streams mostly take turns, so a step is as far from its predecessor as from its successor, or as
// its neighbour is. Then the timeline need not be asked.
int64_t likely_previous(const Store& store, int64_t id) {
  const bool is_like_neighbour = !store.head(id).has_successor() && id > store.first_id();
  const int64_t gap = std::max(store.head(id - is_like_neighbour).link, 1);
  return std::max(id - gap, store.first_id());
}

int64_t previous_of(Timeline& timeline, int64_t id) {
  const Store& store = timeline.store;
  int64_t found = likely_previous(store, id);
  if (found < id && found + store.head(found).link == id) return found;
  if (store.episodes()[store.head(id).episode].oldest_id == id) return kPadding;
  timeline.preceding({&id, 1}, 1, &found);
  return found;
}

// Takes a row past its episode's last step, and returns whether it goes on into another.
bool pass_end(const StreamIndex* streams, Head head, Cursor& row, Timesteps& out) {
  if (head.end() != End::Open) {
    out.steps[row.at] = kPadding;
    out.previous[row.at] = row.id;
    out.is_last[row.at] = true;
    out.is_terminal[row.at] = is_terminated(head.end());
    out.obs_known[row.at] = !is_next_unknown(head.end());
    out.final_places.push_back(static_cast<int64_t>(row.at++));
    out.final_records.push_back(head.episode);
    row.id = streams ? streams->next_start(head.episode) : kPadding;
    if (row.id != kPadding && row.at < row.end) {
      out.previous[row.at] = kPadding;
      out.is_first[row.at] = true;
      return true;
    }
  }
  for (int64_t* ids : {out.steps, out.previous}) std::fill(ids + row.at, ids + row.end, kPadding);
  for (uint8_t* flags : {out.obs_known, out.mask}) std::fill(flags + row.at, flags + row.end, 0);
  return false;
}

// The rows advance together, so that their cache misses overlap.
void walk(const Store& store, const StreamIndex* streams, std::span<Cursor> going, Timesteps& out) {
  const Store::Rows rows = store.rows();
  const int64_t next_id = store.next_id();
  int64_t *const steps = out.steps, *const previous = out.previous;
  const size_t ahead = kMissesInFlight / going.size() + 1;
  // A whole row, since it is about to be gathered.
  const auto ask = [=](int64_t id) { prefetch(rows.at(rows.slot_of(id)), rows.row_bytes); };
  while (!going.empty()) {
    size_t kept = 0;
    for (Cursor row : going) {
      steps[row.at] = row.id;
      if (++row.at == row.end) continue;
      const Head head = rows.head(row.id);
      if (head.has_successor()) [[likely]] {
        const int64_t guess = row.id + head.link * static_cast<int64_t>(ahead);
        if (row.at + ahead <= row.end && guess < next_id) ask(guess);
        previous[row.at] = row.id;
        going[kept++] = {row.id + head.link, row.at, row.end};
        continue;
      }
      prefetch_line(store.episodes().tail(head.episode));
      if (Cursor past = row; pass_end(streams, head, past, out)) {
        const int64_t guess = past.id + (past.id - row.id) * static_cast<int64_t>(ahead - 1);
        ask(guess < next_id ? guess : past.id);
        going[kept++] = past;
      }
    }
    going = going.first(kept);
  }
}

}  // namespace

void find_timesteps(Timeline& timeline, std::span<const int64_t> starts, size_t length,
                    bool across_episodes, Timesteps& out) {
  const Store& store = timeline.store;
  const size_t entries = starts.size() * length;
  for (uint8_t* flags : {out.is_first, out.is_last, out.is_terminal})
    std::fill_n(flags, entries, 0);
  for (uint8_t* flags : {out.obs_known, out.mask}) std::fill_n(flags, entries, 1);
  for (auto* finals : {&out.final_places, &out.final_records}) finals->reserve(entries / 8);
  if (across_episodes) timeline.streams.catch_up();
  const Store::Rows rows = store.rows();
  for (size_t first = 0; first < starts.size(); first += kRowsAtOnce) {
    Cursor going[kRowsAtOnce];
    const std::span some(going, std::min(kRowsAtOnce, starts.size() - first));
    for (size_t row = first; Cursor& cursor : some) {
      cursor = {starts[row], row * length, (row + 1) * length};
      prefetch(rows.at(rows.slot_of(starts[row++])), rows.row_bytes);
    }
    for (const Cursor& row : some) {
      prefetch(rows.at(rows.slot_of(likely_previous(store, row.id))), rows.row_bytes);
    }
    for (const Cursor& row : some) {
      out.previous[row.at] = previous_of(timeline, row.id);
      out.is_first[row.at] = out.previous[row.at] == kPadding;
    }
    walk(store, across_episodes ? &timeline.streams : nullptr, some, out);
  }
}

}  // namespace replaybank
