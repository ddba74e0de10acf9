#include "store/blobs.h"

#include <algorithm>
#include <utility>

#include "bytes.h"

namespace replaybank {

constexpr size_t kLargestSegment = size_t{8} << 20, kFewestBlobsASegment = 4, kFewestSegments = 128;

Blobs::Blobs(JournaledRegion region, size_t largest_blob, size_t rough_bytes)
    : region_(std::move(region)), largest_blob_(largest_blob) {
  const size_t room = std::max({std::min(rough_bytes / kFewestSegments, kLargestSegment),
                                largest_blob * kFewestBlobsASegment, size_t{1}});
  segment_bytes_ = round_up(sizeof(Segment) + room, alignof(Segment));
}

void Blobs::reserve_segments(size_t bytes) {
  const size_t wanted = bytes / (segment_bytes_ - sizeof(Segment) - largest_blob_) + 1;
  if (wanted <= state.free) return;
  const size_t needed = (state.segments + wanted - state.free) * segment_bytes_;
  if (needed > region_.size()) region_.grow(std::max(needed, region_.size() + region_.size() / 64));
}

size_t Blobs::add(size_t bytes) {
  if (bytes > state.limit - state.next) open_segment();
  retain(state.next);
  state.next += bytes;
  state.high_water = std::max(state.high_water, state.next);
  return state.next - bytes;
}

void Blobs::open_segment() {
  if (state.limit > 0) release(state.limit - 1);
  const size_t number = state.free > 0 ? state.first_free : state.segments++;
  Segment& segment = edit(number);
  if (state.free > 0) {
    --state.free;
    state.first_free = segment.next_free;
  }
  segment.references = 1;
  state.next = number * segment_bytes_ + sizeof(Segment);
  state.limit = (number + 1) * segment_bytes_;
}

void Blobs::release(size_t offset) {
  const size_t number = offset / segment_bytes_;
  Segment& segment = edit(number);
  if (--segment.references > 0) return;
  segment.next_free = std::exchange(state.first_free, number);
  ++state.free;
}

void Blobs::resume(const State& committed) {
  region_.grow(committed.segments * segment_bytes_);
  state = committed;
}

}  // namespace replaybank
