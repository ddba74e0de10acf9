#include "store/layout.h"

#include <algorithm>
#include <utility>

#include "bytes.h"
#include "errors.h"
#include "store/frame_codec.h"

namespace replaybank {
namespace {

constexpr size_t kLargestCompressed = size_t{1} << 30;  // the compressor counts in ints
constexpr double kMostBytes = 0x1p59;                   // far below where offsets would overflow

size_t slot_bytes(const Field& field) { return field.indirect() ? sizeof(Reference) : field.bytes; }
bool fits_row(const Field& field) { return slot_bytes(field) <= kLargestRowField; }

Field field_of(const FieldSpec& spec, bool is_obs) {
  require(spec.frames >= 1 && spec.pieces >= 1 && (is_obs || spec.frames == 1), "invalid stack");
  const size_t part_bytes = spec.bytes / spec.frames / spec.pieces;
  require(part_bytes * spec.frames * spec.pieces == spec.bytes,
          "the frames do not divide the stack");
  Field field;
  field.bytes = spec.bytes;
  field.stack = spec.bytes > 0 ? Stack{spec.frames, spec.pieces, part_bytes} : Stack{};
  field.compressed = spec.compress && field.stack.frame_bytes() > kLargestRowField &&
                     spec.bytes <= kLargestCompressed;
  return field;
}

}  // namespace

Layout::Layout(size_t capacity, const std::vector<FieldSpec>& specs, size_t obs_count)
    : obs_count(obs_count) {
  require(obs_count <= specs.size(), "more observation fields than fields");
  double asked = 0;
  for (const FieldSpec& spec : specs) {
    asked += static_cast<double>(spec.bytes) * static_cast<double>(capacity);
    fields.push_back(field_of(spec, fields.size() < obs_count));
  }
  if (asked > kMostBytes) throw OutOfMemoryError("the buffer is larger than any machine's memory");
  place_row();
  place_columns(capacity);
  for (size_t number = 0; number < fields.size(); ++number) {
    Field& field = fields[number];
    if (number < obs_count) field.tail_offset = std::exchange(tail_bytes, tail_bytes + field.bytes);
    given_bytes += field.bytes;
    if (!field.indirect()) continue;
    indirect.push_back(number);
    largest_indirect = std::max(largest_indirect, field.bytes);
    most_blob_bytes += field.bytes;
    frame_bytes += field.compressed ? 0 : field.stack.frame_bytes();
  }
}

// The observation leads the row: a step's bytes then run straight on into its successor's obs.
void Layout::place_row() {
  size_t at = 0;
  auto place = [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      if (fits_row(fields[i]) && fields[i].bytes > 0) {
        fields[i].offset = std::exchange(at, at + slot_bytes(fields[i]));
      }
    }
    at = round_up(at, alignof(Head));
  };
  place(0, obs_count);
  head_offset = std::exchange(at, at + sizeof(Head));
  place(obs_count, fields.size());
  step_bytes = row_bytes = at;
}

void Layout::place_columns(size_t capacity) {
  total_bytes = row_bytes * capacity;
  for (Field& field : fields) {
    field.stride = fits_row(field) ? row_bytes : field.bytes;
    if (fits_row(field)) continue;
    field.offset = round_up(total_bytes, kCacheLine);
    total_bytes = field.offset + field.bytes * capacity;
    step_bytes += field.bytes;
  }
}

}  // namespace replaybank
