#ifdef _WIN32

#include <io.h>
#include <windows.h>

#include <cerrno>
#include <cstring>

#include "platform/pages.h"

namespace replaybank::pages {
namespace {

// Descriptors belong to the C runtime, which this module shares with Python.
HANDLE handle_of(int file) { return reinterpret_cast<HANDLE>(_get_osfhandle(file)); }

// Making one extends the file, even while it is mapped, and reserves its blocks.
HANDLE new_mapping(int file, size_t bytes) {
  return CreateFileMappingW(handle_of(file), nullptr, PAGE_READWRITE,
                            static_cast<DWORD>(bytes >> 32), static_cast<DWORD>(bytes), nullptr);
}

void* map(size_t bytes, int file) {
  if (file == kNoFile)
    return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  const HANDLE mapping = new_mapping(file, bytes);
  if (!mapping) return nullptr;
  void* start = MapViewOfFile(mapping, FILE_MAP_WRITE, 0, 0, bytes);
  CloseHandle(mapping);  // the view keeps it
  return start;
}

}  // namespace

int duplicate(int file) {
  const int copy = _dup(file);
  if (copy != kNoFile) SetHandleInformation(handle_of(copy), HANDLE_FLAG_INHERIT, 0);
  return copy;
}

void close(int file) { _close(file); }

int reserve(int file, size_t bytes) {
  const HANDLE mapping = new_mapping(file, bytes);
  if (!mapping) return GetLastError() == ERROR_DISK_FULL ? ENOSPC : EIO;
  CloseHandle(mapping);
  return 0;
}

bool is_in_memory(int file) { return file == kNoFile; }

void* remap(void* old, size_t old_bytes, size_t bytes, int file) {
  void* start = map(bytes, file);
  if (old && start) {
    if (file == kNoFile) std::memcpy(start, old, old_bytes);
    unmap(old, old_bytes, file);
  }
  return start;
}

void unmap(void* start, size_t, int file) {
  file == kNoFile ? VirtualFree(start, 0, MEM_RELEASE) : UnmapViewOfFile(start);
}

void avoid_huge_pages(void*, size_t) {}

}  // namespace replaybank::pages

#endif
