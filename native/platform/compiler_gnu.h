// The extensions of GCC and Clang that the rest of the code uses.
#pragma once

#include <cstdint>

#define REPLAYBANK_INLINE [[gnu::always_inline]] inline
#define REPLAYBANK_NOINLINE [[gnu::noinline]]
#define REPLAYBANK_FLATTEN [[gnu::flatten]]

// The function is compiled twice, with and without AVX2, and one is chosen when the module loads.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
#define REPLAYBANK_WIDE [[gnu::flatten, gnu::target_clones("avx2", "default")]]
#else
#define REPLAYBANK_WIDE
#endif

namespace replaybank {

// Two words in one register, with ^, |= and []. It can be read from any address.
using WordPair [[gnu::vector_size(16), gnu::aligned(1), gnu::may_alias]] = uint64_t;
// Likewise four floats, with + and *.
using FourFloats [[gnu::vector_size(16), gnu::aligned(1), gnu::may_alias]] = float;

// Into the first-level cache. On AMD's processors the weaker hints leave most of the wait.
REPLAYBANK_INLINE void prefetch_line(const void* address) { __builtin_prefetch(address); }
// Keeps GCC from deleting calls to a function that does nothing but prefetch.
REPLAYBANK_INLINE void keep_call() { asm volatile(""); }

// How many of 16 numbers are at most `bound`.
REPLAYBANK_INLINE uint32_t count_at_most(const int32_t* numbers, int32_t bound) {
  using Four [[gnu::vector_size(16), gnu::aligned(4), gnu::may_alias]] = int32_t;
  const auto* four = reinterpret_cast<const Four*>(numbers);
  const auto above = (four[0] > bound) + (four[1] > bound) + (four[2] > bound) + (four[3] > bound);
  const auto pairs = above + decltype(above){above[2], above[3], above[0], above[1]};
  return 16 + (pairs + decltype(above){pairs[1], pairs[0], pairs[3], pairs[2]})[0];
}

// The upper 64 bits of the product.
inline uint64_t multiply_high(uint64_t a, uint64_t b) { return __uint128_t{a} * b >> 64; }

// Tells the processor that this thread is in a spin loop.
inline void spin_pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace replaybank
