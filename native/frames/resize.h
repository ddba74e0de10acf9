// Antialiased bilinear resizing, by the filter that Pillow and torchvision use.
#pragma once

#include <cstddef>
#include <cstdint>

namespace replaybank {

// Rows of pixels with their channels side by side. `stride` counts values from row to row.
template <class T>
struct Image {
  T* values;
  size_t height, width, channels, stride;
};

// Both have the same channels, and no empty axis. The result is the same on every processor.
void resize(const Image<const uint8_t>& from, const Image<uint8_t>& to);
void resize(const Image<const float>& from, const Image<float>& to);

}  // namespace replaybank
