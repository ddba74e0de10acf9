#include "store/region.h"

#include <sys/mman.h>

#include <cstring>
#include <string>
#include <utility>

#include "bytes.h"
#include "errors.h"

namespace replaybank {
namespace {

constexpr size_t kPage = size_t{1} << 14;  // the largest base page in common use
constexpr size_t kHugePage = size_t{1} << 21;

void* map_anonymous(size_t bytes) {
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

void* remap_anonymous(void* old, size_t old_bytes, size_t bytes) {
#ifdef __linux__
  return mremap(old, old_bytes, bytes, MREMAP_MAYMOVE);
#else
  void* moved = map_anonymous(bytes);
  if (moved != MAP_FAILED) {
    std::memcpy(moved, old, old_bytes);
    munmap(old, old_bytes);
  }
  return moved;
#endif
}

// Random reads over small pages spend most of their time on address translation.
void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes >= kHugePage) madvise(start, bytes, MADV_HUGEPAGE);
#endif
}

}  // namespace

Region::~Region() {
  if (data_) munmap(data_, size_);
}

void Region::grow(size_t bytes) {
  if (bytes <= size_) return;
  bytes = round_up(bytes, bytes >= kHugePage ? kHugePage : kPage);
  void* start = data_ ? remap_anonymous(data_, size_, bytes) : map_anonymous(bytes);
  if (start == MAP_FAILED) {
    throw OutOfMemoryError("the system refused " + std::to_string(bytes) +
                           " bytes of memory; use a smaller capacity");
  }
  prefer_huge_pages(start, bytes);
  data_ = static_cast<std::byte*>(start);
  size_ = bytes;
}

void Region::swap(Region& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
}

}  // namespace replaybank
