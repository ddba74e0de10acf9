// Runs of bytes of any length, appended to fixed-size segments. A segment counts the references
// to its blobs, and is reused once they are gone. Steps leave in the order in which they came, so
// segments empty whole and nothing needs compacting.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "store/region.h"

namespace replaybank {

class Blobs {
 public:
  Blobs() = default;
  // `expected_bytes` are reserved at once; `rough_bytes` only guides the segments' size.
  Blobs(size_t largest_blob, size_t rough_bytes, size_t expected_bytes, int file);

  // Makes sure that blobs of this many bytes in all can be added.
  void reserve(size_t bytes);
  // Returns the offset of a new blob with one reference. Precondition: room was reserved.
  size_t add(size_t bytes);
  void retain(size_t offset) { ++references_[offset / segment_bytes_]; }
  void release(size_t offset);
  void clear();

  std::byte* at(size_t offset) const { return region_.data() + offset; }
  size_t bytes() const { return high_water_; }

 private:
  Region region_;
  size_t segment_bytes_ = 1, largest_blob_ = 0;
  size_t next_ = 0, limit_ = 0, high_water_ = 0;  // next_ to limit_ is left of the open segment
  std::vector<uint64_t> references_;              // by segment; the open one holds one on itself
  std::vector<size_t> free_;
};

}  // namespace replaybank
