// Keeps values in blobs, compressed if asked. Successive images differ little, so most are
// compressed as their difference from a recent key image.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "store/blobs.h"

namespace replaybank {

// Both have the signature of LZ4's block functions: (from, to, bytes, room) to bytes written.
struct Compressor {
  using Function = int (*)(const char*, char*, int, int);
  Function compress = nullptr, decompress = nullptr;
};

// What a slot holds in place of a value. It is packed, so that it can lie anywhere in a row.
#pragma pack(push, 1)
struct Reference {
  uint64_t offset : 61;
  uint64_t present : 1;
  uint64_t compressed : 1;
  uint64_t whole : 1;  // for the frames: a whole stack, and not one frame of it
};

// What a compressed blob starts with.
struct BlobHeader {
  uint32_t bytes;
  uint32_t age;  // values since the key; 0 if this is one
  Reference key;
};
#pragma pack(pop)

class FrameCodec {
 public:
  FrameCodec() = default;
  FrameCodec(Blobs blobs, Compressor compressor, size_t largest_value, size_t cached_values);

  // `earlier` is absent, or a value of the same size that this one may resemble.
  // A blob is never larger than its value. Precondition: room was reserved in `blobs`.
  Reference pack(const std::byte* value, size_t bytes, bool compress, Reference earlier);
  Reference share(Reference reference);
  void release(Reference reference);
  // Goes on from where another process left off, which may have reused any cached blob's place.
  void resume(const Blobs::State& committed);

  // The bytes stay valid until the next pack(), or until cached_values / 2 more have been unpacked.
  const std::byte* unpack(Reference reference, size_t bytes) const;

  Blobs blobs;

 private:
  struct Cached {
    size_t offset = SIZE_MAX;
    uint64_t used = 0;
  };

  const BlobHeader& header(Reference reference) const {
    return *reinterpret_cast<const BlobHeader*>(blobs.at(reference.offset));
  }
  bool take_difference(const std::byte* value, size_t bytes, Reference key);

  Compressor compressor_;
  size_t largest_value_ = 0;
  Region difference_, compressed_, cache_bytes_;
  mutable std::vector<Cached> cache_;
  mutable uint64_t clock_ = 0;
};

}  // namespace replaybank
