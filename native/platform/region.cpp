#include "platform/region.h"

#include <cerrno>
#include <cstring>
#include <string>
#include <utility>

#include "bytes.h"
#include "errors.h"

namespace replaybank {
namespace {

constexpr size_t kPage = size_t{1} << 14;  // the largest base page in common use

void reserve_blocks(int file, size_t old_bytes, size_t bytes) {
  const int error = pages::reserve(file, bytes);
  if (error == 0) return;
  const std::string cause =
      " cannot take " + std::to_string(bytes - old_bytes) + " more bytes: " + std::strerror(error);
  if (pages::is_in_memory(file) && error != ENOSPC) throw OutOfMemoryError("shared memory" + cause);
  throw FileAccessError("the buffer's directory" + cause);
}

}  // namespace

Region::Region(size_t bytes, int file) : Region() {
  if (file != kNoFile && (file_ = pages::duplicate(file)) == kNoFile) {
    throw FileAccessError(std::string("cannot keep a buffer's file open: ") + std::strerror(errno));
  }
  grow(bytes);
}

Region::~Region() {
  if (data_) pages::unmap(data_, size_, file_);
  if (file_ != kNoFile) pages::close(file_);
}

void Region::enlarge(size_t bytes) {
  bytes = round_up(bytes, bytes >= kHugePage ? kHugePage : kPage);
  if (file_ != kNoFile) reserve_blocks(file_, size_, bytes);
  void* start = pages::remap(data_, size_, bytes, file_);
  if (!start) {
    throw OutOfMemoryError("the system refused " + std::to_string(bytes) + " bytes of memory");
  }
  data_ = static_cast<std::byte*>(start);
  size_ = bytes;
}

void Region::fix_at(size_t bytes) {
  const size_t whole_pages = bytes / kHugePage * kHugePage;
  if (whole_pages > 0) pages::avoid_huge_pages(data_ + whole_pages, size_ - whole_pages);
}

void Region::swap(Region& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  std::swap(file_, other.file_);
}

}  // namespace replaybank
