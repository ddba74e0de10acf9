// Copying, comparing and prefetching short runs of bytes whose length is known only at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "platform/compiler.h"

namespace replaybank {

constexpr size_t kCacheLine = 64;
constexpr size_t kInlineBytes = 256;  // beyond this the C library's routines win

constexpr size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// Copies a run of between Front and Front + Back bytes as two pieces that may overlap.
template <size_t Front, size_t Back>
inline void copy_ends(std::byte* to, const std::byte* from, size_t bytes) {
  std::memcpy(to, from, Front);
  std::memcpy(to + bytes - Back, from + bytes - Back, Back);
}

// Calls use(copy) with the fastest copy(to, from) for runs of this length, so that a loop over many
// runs chooses only once.
template <class Use>
REPLAYBANK_INLINE void with_copier(size_t bytes, Use use) {
  using To = std::byte*;
  using From = const std::byte*;
  if (bytes > kInlineBytes) return use([=](To to, From from) { std::memcpy(to, from, bytes); });
  if (bytes > 128) return use([=](To to, From from) { copy_ends<128, 128>(to, from, bytes); });
  if (bytes > 80) return use([=](To to, From from) { copy_ends<64, 64>(to, from, bytes); });
  if (bytes > 64) return use([=](To to, From from) { copy_ends<64, 16>(to, from, bytes); });
  if (bytes > 32) return use([=](To to, From from) { copy_ends<32, 32>(to, from, bytes); });
  if (bytes > 16) return use([=](To to, From from) { copy_ends<16, 16>(to, from, bytes); });
  if (bytes > 8) return use([=](To to, From from) { copy_ends<8, 8>(to, from, bytes); });
  if (bytes > 4) return use([=](To to, From from) { copy_ends<4, 4>(to, from, bytes); });
  if (bytes == 4) return use([](To to, From from) { std::memcpy(to, from, 4); });
  if (bytes > 1) return use([=](To to, From from) { copy_ends<2, 1>(to, from, bytes); });
  if (bytes == 1) use([](To to, From from) { *to = *from; });
}

REPLAYBANK_INLINE void copy_bytes(std::byte* to, const std::byte* from, size_t bytes) {
  with_copier(bytes, [&](auto copy) { copy(to, from); });
}

// Observations are mostly equal and short, and a call to the C library would cost more than they.
inline bool same_bytes(const std::byte* a, const std::byte* b, size_t bytes) {
  if (bytes < sizeof(WordPair) || bytes > kInlineBytes) {
    return bytes == 0 || std::memcmp(a, b, bytes) == 0;
  }
  auto difference = [=](size_t at) -> WordPair {
    return *reinterpret_cast<const WordPair*>(a + at) ^ *reinterpret_cast<const WordPair*>(b + at);
  };
  WordPair all = difference(bytes - sizeof(WordPair));
  for (size_t at = 0; at + sizeof(WordPair) < bytes; at += sizeof(WordPair)) all |= difference(at);
  return (all[0] | all[1]) == 0;
}

// Asks for the start of a run; the hardware follows a long one by itself.
inline void prefetch(const void* start, size_t bytes = 1) {
  const auto first = reinterpret_cast<uintptr_t>(start);
  const uintptr_t last = first + (bytes < kInlineBytes ? bytes : kInlineBytes) - 1;
  // A fixed count for each length keeps this loop predictable whatever the alignment.
  for (uintptr_t at = first; at < last; at += kCacheLine) {
    prefetch_line(reinterpret_cast<const void*>(at));
  }
  prefetch_line(reinterpret_cast<const void*>(last));
  keep_call();
}

}  // namespace replaybank
