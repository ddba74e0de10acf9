// Where each part of a step lives. Small fields share one row, so that a random read touches few
// cache lines. Large ones get a column each, so that walking the rows stays cheap.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "bytes.h"
#include "store/stacks.h"

namespace replaybank {

// How an episode stands after its last step.
enum class End : int32_t {
  Open = 0,
  Truncated = -1,
  Terminated = -2,
  TruncatedNextUnknown = -3,
  TerminatedNextUnknown = -4,
};
constexpr size_t kEndCount = 5;

constexpr End end_of(bool terminated, bool truncated, bool next_known) {
  if (terminated) return next_known ? End::Terminated : End::TerminatedNextUnknown;
  if (!next_known) return End::TruncatedNextUnknown;
  return truncated ? End::Truncated : End::Open;
}
constexpr bool is_terminated(End end) {
  return end == End::Terminated || end == End::TerminatedNextUnknown;
}
constexpr bool is_truncated(End end) {
  return end == End::Truncated || end == End::TruncatedNextUnknown;
}
constexpr bool is_next_unknown(End end) {
  return end == End::TruncatedNextUnknown || end == End::TerminatedNextUnknown;
}

constexpr size_t kLargestRowField = 256;  // in bytes; only larger fields are ever compressed

// The part of a row that every step has.
struct Head {
  int32_t link;  // above 0: successor's id minus this id. Otherwise an End.
  float reward;
  uint32_t episode;  // index of the episode's record
  uint32_t time;     // low bits of the step's time; the record supplies the rest

  bool has_successor() const { return link > 0; }
  End end() const { return static_cast<End>(link > 0 ? 0 : link); }
};

// A head can straddle two lines, and one unasked line in twenty would slow a walk by a third.
REPLAYBANK_INLINE void prefetch(const Head& head) { prefetch(&head, sizeof head); }

// How one array-valued leaf of a step is to be kept.
struct FieldSpec {
  size_t bytes, frames, pieces;  // see Stack
  bool compress;                 // small fields never are
};

// A leaf's place. A slot's value, or if it is indirect a Reference, is at offset + slot * stride.
struct Field {
  size_t bytes = 0;
  size_t offset = 0;
  size_t stride = 0;
  size_t tail_offset = 0;  // observations only: its place in an episode's tail
  Stack stack;
  bool compressed = false;

  bool indirect() const { return compressed || stack.frames > 1; }
};

struct Layout {
  Layout() = default;
  // The first `obs_count` specs are the observation's. Throws if the total is absurd.
  Layout(size_t capacity, const std::vector<FieldSpec>& specs, size_t obs_count);

  bool in_row(const Field& field) const { return field.offset < row_bytes; }

  std::vector<Field> fields;
  size_t obs_count = 0;
  size_t head_offset = 0;
  size_t row_bytes = sizeof(Head);
  size_t step_bytes = sizeof(Head);  // a row and its share of every column
  size_t given_bytes = 0;            // of a step's values, before any is stacked or compressed
  size_t tail_bytes = 0;
  size_t total_bytes = 0;

  std::vector<size_t> indirect;  // those fields' numbers
  size_t largest_indirect = 0;
  size_t most_blob_bytes = 0;  // that one step can need
  size_t frame_bytes = 0;      // that each step needs for its uncompressed frames

 private:
  void place_row();
  void place_columns(size_t capacity);
};

}  // namespace replaybank
