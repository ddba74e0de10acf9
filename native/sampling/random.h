// A small generator (the xoshiro256++ recurrence) whose whole state is four words.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "platform/compiler.h"

namespace replaybank {

struct Random {
  std::array<uint64_t, 4> state;  // not all zero

  uint64_t next() {
    auto& [a, b, c, d] = state;
    const uint64_t result = std::rotl(a + d, 23) + a;
    const uint64_t shifted = b << 17;
    c ^= a;
    d ^= b;
    b ^= c;
    a ^= d;
    c ^= shifted;
    d = std::rotl(d, 45);
    return result;
  }

  // In [0, bound). For bounds below 2^32 the bias is under 2^-32.
  int64_t below(int64_t bound) { return static_cast<int64_t>(multiply_high(next(), bound)); }

  // In [0, 1).
  double unit() { return static_cast<double>(static_cast<int64_t>(next() >> 11)) * 0x1p-53; }
};

}  // namespace replaybank
