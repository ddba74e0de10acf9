#include "platform/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string>
#include <utility>

#include "bytes.h"
#include "errors.h"

namespace replaybank {
namespace {

constexpr size_t kPage = size_t{1} << 14;  // the largest base page in common use
constexpr size_t kHugePage = size_t{1} << 21;

void* map(size_t bytes, int file) {
  const int flags = file == kNoFile ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file, 0);
}

void* remap(void* old, size_t old_bytes, size_t bytes, [[maybe_unused]] int file) {
#ifdef __linux__
  return mremap(old, old_bytes, bytes, MREMAP_MAYMOVE);
#else
  void* moved = map(bytes, file);
  if (moved == MAP_FAILED) return moved;
  if (file == kNoFile) std::memcpy(moved, old, old_bytes);
  munmap(old, old_bytes);
  return moved;
#endif
}

// Files in memory are the only ones that have seals.
bool is_in_memory(int file) {
#ifdef F_GET_SEALS
  if (file != kNoFile) return fcntl(file, F_GET_SEALS) >= 0;
#endif
  return file == kNoFile;
}

// Another process may have done so already.
void reserve_blocks(int file, size_t bytes) {
  struct stat status{};
  fstat(file, &status);
  const auto old_bytes = static_cast<size_t>(status.st_size);
  if (bytes <= old_bytes) return;
#ifdef __linux__
  int error = EINTR;
  while (error == EINTR) error = posix_fallocate(file, old_bytes, bytes - old_bytes);
#else
  const int error = ftruncate(file, bytes) == 0 ? 0 : errno;
#endif
  if (error == 0) return;
  [[maybe_unused]] const int ignored = ftruncate(file, old_bytes);
  const std::string cause =
      " cannot take " + std::to_string(bytes - old_bytes) + " more bytes: " + std::strerror(error);
  if (is_in_memory(file) && error != ENOSPC) throw OutOfMemoryError("shared memory" + cause);
  throw FileAccessError("the buffer's directory" + cause);
}

// In memory, random reads over small pages spend most of their time on address translation. In a
// file, reading ahead of them would only push useful pages out.
void expect_random_reads(void* start, size_t bytes, int file) {
  const bool in_memory = is_in_memory(file);
  if (!in_memory) madvise(start, bytes, MADV_RANDOM);
#ifdef MADV_HUGEPAGE
  if (in_memory && bytes >= kHugePage) madvise(start, bytes, MADV_HUGEPAGE);
#endif
}

}  // namespace

Region::Region(size_t bytes, int file) : Region() {
  if (file != kNoFile && (file_ = fcntl(file, F_DUPFD_CLOEXEC, 0)) == kNoFile) {
    throw FileAccessError(std::string("cannot keep a buffer's file open: ") + std::strerror(errno));
  }
  grow(bytes);
}

Region::~Region() {
  if (data_) munmap(data_, size_);
  if (file_ != kNoFile) close(file_);
}

void Region::enlarge(size_t bytes) {
  bytes = round_up(bytes, bytes >= kHugePage ? kHugePage : kPage);
  if (file_ != kNoFile) reserve_blocks(file_, bytes);
  void* start = data_ ? remap(data_, size_, bytes, file_) : map(bytes, file_);
  if (start == MAP_FAILED) {
    throw OutOfMemoryError("the system refused " + std::to_string(bytes) + " bytes of memory");
  }
  expect_random_reads(start, bytes, file_);
  data_ = static_cast<std::byte*>(start);
  size_ = bytes;
}

void Region::fix_at([[maybe_unused]] size_t bytes) {
#ifdef MADV_NOHUGEPAGE
  const size_t whole_pages = bytes / kHugePage * kHugePage;
  if (whole_pages > 0) madvise(data_ + whole_pages, size_ - whole_pages, MADV_NOHUGEPAGE);
#endif
}

void Region::swap(Region& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  std::swap(file_, other.file_);
}

}  // namespace replaybank
