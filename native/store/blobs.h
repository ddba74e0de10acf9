// Runs of bytes of any length, appended to fixed-size segments. A segment counts the references
// to its blobs, and is reused once they are gone. Steps leave in the order in which they came, so
// segments empty whole and nothing needs compacting.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shared/journal.h"

namespace replaybank {

class Blobs {
 public:
  struct State {
    size_t next = 0, limit = 0;  // what is left of the open segment
    size_t high_water = 0;
    size_t segments = 0, free = 0, first_free = 0;
  };

  Blobs() = default;
  // `rough_bytes`, the size that all blobs may come to, only guides the segments' size.
  Blobs(JournaledRegion region, size_t largest_blob, size_t rough_bytes);

  // Makes sure that blobs of this many bytes in all can be added.
  void reserve(size_t bytes) {
    if (bytes > state.limit - state.next) reserve_segments(bytes);
  }
  // Returns the offset of a new blob with one reference. Precondition: room was reserved.
  size_t add(size_t bytes);
  void retain(size_t offset) { ++edit(offset / segment_bytes_).references; }
  void release(size_t offset);
  void clear() { state = {.high_water = state.high_water}; }
  // Goes on from where another process left off.
  void resume(const State& committed);

  std::byte* at(size_t offset) const { return region_.data() + offset; }
  size_t bytes() const { return state.high_water; }

  State state;

 private:
  // At the start of each segment. The open one holds a reference to itself.
  struct Segment {
    size_t references, next_free;
  };

  Segment& edit(size_t segment) const {
    return region_.edit(*reinterpret_cast<Segment*>(at(segment * segment_bytes_)));
  }
  void reserve_segments(size_t bytes);
  void open_segment();

  JournaledRegion region_;
  size_t segment_bytes_ = 1, largest_blob_ = 0;
};

}  // namespace replaybank
