// What compiler_gnu.h has, with the extensions of MSVC for x86-64.
#pragma once

#include <intrin.h>

#include <cstddef>
#include <cstdint>

#define REPLAYBANK_INLINE __forceinline
#define REPLAYBANK_NOINLINE __declspec(noinline)
#define REPLAYBANK_FLATTEN
#define REPLAYBANK_WIDE

namespace replaybank {

#pragma pack(push, 1)
struct WordPair {
  uint64_t low, high;

  uint64_t operator[](size_t at) const { return at == 0 ? low : high; }
  WordPair operator^(WordPair other) const { return {low ^ other.low, high ^ other.high}; }
  void operator|=(WordPair other) { low |= other.low, high |= other.high; }
};
#pragma pack(pop)

struct FourFloats {
  float lanes[4];

  void operator+=(const FourFloats& other) {
    _mm_storeu_ps(lanes, _mm_add_ps(_mm_loadu_ps(lanes), _mm_loadu_ps(other.lanes)));
  }
  friend FourFloats operator*(float factor, FourFloats four) {
    _mm_storeu_ps(four.lanes, _mm_mul_ps(_mm_set1_ps(factor), _mm_loadu_ps(four.lanes)));
    return four;
  }
};

inline void prefetch_line(const void* address) {
  _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T0);
}
inline void keep_call() {}

inline uint32_t count_at_most(const int32_t* numbers, int32_t bound) {
  uint32_t count = 0;
  for (size_t i = 0; i < 16; ++i) count += numbers[i] <= bound;
  return count;
}

inline uint64_t multiply_high(uint64_t a, uint64_t b) {
  uint64_t high;
  _umul128(a, b, &high);
  return high;
}

inline void spin_pause() { _mm_pause(); }

}  // namespace replaybank
