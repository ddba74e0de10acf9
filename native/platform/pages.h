// The system's calls for mapping pages, from pages_posix.cpp or pages_windows.cpp. A `file` is a
// descriptor, or kNoFile for zeroed memory.
#pragma once

#include <cstddef>

namespace replaybank {

constexpr int kNoFile = -1;
constexpr size_t kHugePage = size_t{1} << 21;

namespace pages {

// A descriptor that programs which are run do not inherit, or kNoFile with errno set.
int duplicate(int file);
void close(int file);

// Makes a file at least this long, with its blocks reserved. Returns 0, or the cause as an errno.
int reserve(int file, size_t bytes);
bool is_in_memory(int file);

// Maps `bytes` in place of `old`, which may be null, and keeps its contents. If the system refuses,
// it returns null and `old` stays.
void* remap(void* old, size_t old_bytes, size_t bytes, int file);
void unmap(void* start, size_t bytes, int file);

void avoid_huge_pages(void* start, size_t bytes);

}  // namespace pages
}  // namespace replaybank
