#include "store/layout.h"

#include "bytes.h"
#include "errors.h"

namespace replaybank {
namespace {

constexpr size_t kLargestRowField = 256;
constexpr double kMostBytes = 0x1p60;  // far below where the offsets would overflow

bool fits_row(size_t bytes) { return bytes <= kLargestRowField; }

}  // namespace

Layout::Layout(size_t capacity, const std::vector<size_t>& field_bytes, size_t obs_count)
    : fields(field_bytes.size()), obs_count(obs_count) {
  require(obs_count <= fields.size(), "more observation fields than fields");
  double asked = 0;
  for (size_t bytes : field_bytes) asked += static_cast<double>(bytes) * capacity;
  if (asked > kMostBytes) throw OutOfMemoryError("the buffer is larger than any machine's memory");

  // The observation leads the row: a step's bytes then run straight on into its successor's obs.
  size_t at = 0;
  auto place_in_row = [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      fields[i].bytes = field_bytes[i];
      if (!fits_row(field_bytes[i]) || field_bytes[i] == 0) continue;
      fields[i].offset = at;
      at += field_bytes[i];
    }
    at = round_up(at, alignof(Head));
  };
  place_in_row(0, obs_count);
  head_offset = at;
  at += sizeof(Head);
  place_in_row(obs_count, fields.size());
  step_bytes = row_bytes = at;

  total_bytes = row_bytes * capacity;
  for (Field& field : fields) {
    field.stride = fits_row(field.bytes) ? row_bytes : field.bytes;
    if (fits_row(field.bytes)) continue;
    field.offset = round_up(total_bytes, kCacheLine);
    total_bytes = field.offset + field.bytes * capacity;
    step_bytes += field.bytes;
  }
  for (size_t i = 0; i < obs_count; ++i) {
    fields[i].tail_offset = tail_bytes;
    tail_bytes += fields[i].bytes;
  }
}

}  // namespace replaybank
