// A growable run of zeroed pages. Pages cost memory only once they are written.
#pragma once

#include <cstddef>

namespace replaybank {

class Region {
 public:
  Region() = default;
  explicit Region(size_t bytes) { grow(bytes); }
  Region(Region&& other) noexcept { swap(other); }
  Region& operator=(Region&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Region();

  // Keeps the contents but may move them. Throws OutOfMemoryError and then changes nothing.
  void grow(size_t bytes);

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data_);
  }

 private:
  void swap(Region& other) noexcept;

  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace replaybank
