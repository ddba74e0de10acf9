// A growable run of zeroed pages, in memory or in a file. In memory, a page costs nothing until it
// is written. A file's blocks are reserved as it grows, since a write to a mapped hole on a full
// disk would kill the process.
#pragma once

#include <cstddef>

#include "platform/pages.h"

namespace replaybank {

class Region {
 public:
  Region() = default;
  // `file` is a descriptor, which is duplicated. What that file already holds is kept.
  explicit Region(size_t bytes, int file = kNoFile);
  Region(Region&& other) noexcept { swap(other); }
  Region& operator=(Region&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Region();

  // Keeps the contents but may move them. If it throws, they are where they were.
  void grow(size_t bytes) {
    if (bytes > size_) enlarge(bytes);
  }

  // Keeps what lies beyond `bytes` from being made resident as part of a huge page. The region must
  // not grow afterwards.
  void fix_at(size_t bytes);

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data_);
  }

 private:
  void enlarge(size_t bytes);
  void swap(Region& other) noexcept;

  std::byte* data_ = nullptr;
  size_t size_ = 0;
  int file_ = kNoFile;
};

}  // namespace replaybank
