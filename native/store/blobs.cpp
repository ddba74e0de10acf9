#include "store/blobs.h"

#include <algorithm>

namespace replaybank {

constexpr size_t kLargestSegment = size_t{8} << 20, kFewestBlobsASegment = 4, kFewestSegments = 128;

Blobs::Blobs(size_t largest_blob, size_t rough_bytes, size_t expected_bytes, int file)
    : region_(expected_bytes, file), largest_blob_(largest_blob) {
  segment_bytes_ = std::max({std::min(rough_bytes / kFewestSegments, kLargestSegment),
                             largest_blob * kFewestBlobsASegment, size_t{1}});
}

void Blobs::reserve(size_t bytes) {
  if (bytes <= limit_ - next_) return;
  const size_t wanted = bytes / (segment_bytes_ - largest_blob_) + 1;
  if (wanted <= free_.size()) return;
  const size_t segments = references_.size() + wanted - free_.size();
  if (segments * segment_bytes_ > region_.size()) {
    region_.grow(std::max(segments * segment_bytes_, region_.size() + region_.size() / 16));
  }
  if (segments > free_.capacity()) {
    references_.reserve(2 * segments);
    free_.reserve(2 * segments);
  }
}

size_t Blobs::add(size_t bytes) {
  if (bytes > limit_ - next_) {
    if (limit_ > 0) release(limit_ - 1);
    if (free_.empty()) {
      free_.push_back(references_.size());
      references_.push_back(0);
    }
    next_ = free_.back() * segment_bytes_;
    limit_ = next_ + segment_bytes_;
    free_.pop_back();
    retain(next_);
  }
  retain(next_);
  next_ += bytes;
  high_water_ = std::max(high_water_, next_);
  return next_ - bytes;
}

void Blobs::release(size_t offset) {
  const size_t segment = offset / segment_bytes_;
  if (--references_[segment] == 0) free_.push_back(segment);
}

void Blobs::clear() {
  references_.clear();
  free_.clear();
  next_ = limit_ = 0;
}

}  // namespace replaybank
