// The geometry of a stack of frames. Seen as bytes, a stack is `pieces` runs of `frames` equal
// parts, and frame j is part j of every run. Stacked on the first axis there is one run; stacked on
// the last, one for each pixel.
#pragma once

#include <cstddef>
#include <span>

namespace replaybank {

// A frame's parts lie `stride` bytes apart.
struct FrameView {
  const std::byte* start;
  size_t stride;
};

struct Stack {
  size_t frames = 1, pieces = 1, part_bytes = 0;

  size_t frame_bytes() const { return pieces * part_bytes; }
  FrameView alone(const std::byte* frame) const { return {frame, part_bytes}; }
  FrameView within(const std::byte* stack, size_t frame) const {
    return {stack + frame * part_bytes, frames * part_bytes};
  }

  // Whether `later` is `earlier` without its oldest frame, and with one more.
  bool is_shift(const std::byte* earlier, const std::byte* later) const;
  // The oldest frame, contiguous. It is copied to `scratch` if it has to be.
  const std::byte* oldest(const std::byte* stack, std::byte* scratch) const;
  void assemble(std::span<const FrameView> views, std::byte* stack) const;
};

}  // namespace replaybank
