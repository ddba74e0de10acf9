// A set of slots that can count and index its members in logarithmic time: a bitmap, with a
// Fenwick tree over the words' counts.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "platform/region.h"

namespace replaybank {

class SlotSet {
 public:
  explicit SlotSet(size_t slots)
      : word_count_(slots / 64 + 1),
        words_(word_count_ * sizeof(uint64_t)),
        counts_((word_count_ + 1) * sizeof(uint32_t)) {}

  size_t size() const { return size_; }
  bool contains(size_t slot) const { return words_.as<uint64_t>()[slot / 64] >> slot % 64 & 1; }

  void set(size_t slot, bool member) {
    if (contains(slot) == member) return;
    words_.as<uint64_t>()[slot / 64] ^= uint64_t{1} << slot % 64;
    const int change = member ? 1 : -1;
    size_ += change;
    for (size_t node = slot / 64 + 1; node <= word_count_; node += node & -node) {
      counts_.as<uint32_t>()[node] += change;
    }
  }

  // How many members are below `slot`, which may be one past the last.
  size_t rank(size_t slot) const {
    const uint64_t below = (uint64_t{1} << slot % 64) - 1;
    size_t count = std::popcount(words_.as<uint64_t>()[slot / 64] & below);
    for (size_t node = slot / 64; node > 0; node &= node - 1) count += counts_.as<uint32_t>()[node];
    return count;
  }

  // The member of that rank. Precondition: rank < size().
  size_t select(size_t rank) const {
    size_t word = 0;
    for (size_t step = std::bit_floor(word_count_); step > 0; step /= 2) {
      if (word + step > word_count_) continue;
      const size_t count = counts_.as<uint32_t>()[word + step];
      const size_t pass = count <= rank;
      word += pass * step;
      rank -= pass * count;
    }
    uint64_t bits = words_.as<uint64_t>()[word];
    for (; rank > 0; --rank) bits &= bits - 1;
    return word * 64 + std::countr_zero(bits);
  }

 private:
  size_t word_count_, size_ = 0;
  Region words_, counts_;
};

}  // namespace replaybank
