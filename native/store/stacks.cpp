#include "store/stacks.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "bytes.h"

namespace replaybank {
namespace {

void copy_parts(FrameView from, std::byte* to, size_t to_stride, size_t pieces, size_t bytes) {
  with_copier(bytes, [=](auto copy) {
    for (size_t i = 0; i < pieces; ++i) copy(to + i * to_stride, from.start + i * from.stride);
  });
}

// Four grey frames along the last axis, as Atari has them, get loops that vectorise.
bool is_four_bytes_a_pixel(const Stack& stack) {
  return stack.frames == 4 && stack.part_bytes == 1;
}

}  // namespace

bool Stack::is_shift(const std::byte* earlier, const std::byte* later) const {
  if (is_four_bytes_a_pixel(*this)) {
    std::byte differences{};
    for (size_t i = 0; i < 4 * pieces; i += 4) {
      differences |= (earlier[i + 1] ^ later[i]) | (earlier[i + 2] ^ later[i + 1]) |
                     (earlier[i + 3] ^ later[i + 2]);
    }
    return differences == std::byte{0};
  }
  const size_t run = frames * part_bytes;
  for (size_t at = 0; at < pieces * run; at += run) {
    if (!same_bytes(earlier + at + part_bytes, later + at, run - part_bytes)) return false;
  }
  return true;
}

const std::byte* Stack::oldest(const std::byte* stack, std::byte* scratch) const {
  if (pieces == 1) return stack;
  copy_parts(within(stack, 0), scratch, part_bytes, pieces, part_bytes);
  return scratch;
}

void Stack::assemble(std::span<const FrameView> views, std::byte* __restrict stack) const {
  if (is_four_bytes_a_pixel(*this) && views[3].stride == 1) {
    const std::byte *a = views[0].start, *b = views[1].start, *c = views[2].start,
                    *d = views[3].start;
    for (size_t i = 0, count = pieces; i < count; ++i) {
      stack[4 * i] = a[i], stack[4 * i + 1] = b[i], stack[4 * i + 2] = c[i],
                stack[4 * i + 3] = d[i];
    }
    return;
  }
  for (size_t frame = 0; frame < frames; ++frame) {
    copy_parts(views[frame], stack + frame * part_bytes, frames * part_bytes, pieces, part_bytes);
  }
}

}  // namespace replaybank
