#ifndef _WIN32

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "platform/pages.h"

namespace replaybank::pages {
namespace {

int extend(int file, off_t from, off_t to) {
#ifdef __APPLE__
  // It reserves blocks beyond those that the file has, and leaves the length as it is.
  fstore_t wanted{F_ALLOCATEALL, F_PEOFPOSMODE, 0, to - from, 0};
  if (fcntl(file, F_PREALLOCATE, &wanted) != 0 && errno == ENOSPC) return ENOSPC;
  return ftruncate(file, to) == 0 ? 0 : errno;
#else
  int error = EINTR;
  while (error == EINTR) error = posix_fallocate(file, from, to - from);
  return error;
#endif
}

void* move(void* old, size_t old_bytes, size_t bytes, int file) {
#ifdef __linux__
  if (old) return mremap(old, old_bytes, bytes, MREMAP_MAYMOVE);
#endif
  const int flags = file == kNoFile ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file, 0);
  if (old && start != MAP_FAILED) {
    if (file == kNoFile) std::memcpy(start, old, old_bytes);
    munmap(old, old_bytes);
  }
  return start;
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

int duplicate(int file) { return fcntl(file, F_DUPFD_CLOEXEC, 0); }
void close(int file) { ::close(file); }

// Another process may have done so already.
int reserve(int file, size_t bytes) {
  struct stat status{};
  if (fstat(file, &status) != 0) return errno;
  if (bytes <= static_cast<size_t>(status.st_size)) return 0;
  const int error = extend(file, status.st_size, bytes);
  if (error == 0) return 0;
  [[maybe_unused]] const int ignored = ftruncate(file, status.st_size);
  return error;
}

// Files in memory are the only ones that have seals.
bool is_in_memory(int file) {
#ifdef F_GET_SEALS
  if (file != kNoFile) return fcntl(file, F_GET_SEALS) >= 0;
#endif
  return file == kNoFile;
}

void* remap(void* old, size_t old_bytes, size_t bytes, int file) {
  void* start = move(old, old_bytes, bytes, file);
  if (start == MAP_FAILED) return nullptr;
  expect_random_reads(start, bytes, file);
  return start;
}

void unmap(void* start, size_t bytes, int) { munmap(start, bytes); }

void avoid_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_NOHUGEPAGE
  madvise(start, bytes, MADV_NOHUGEPAGE);
#endif
}

}  // namespace replaybank::pages

#endif
