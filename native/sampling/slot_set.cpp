#include "sampling/slot_set.h"

#include <algorithm>
#include <array>
#include <bit>

#include "platform/compiler.h"

namespace replaybank {
namespace {

constexpr int32_t kFan = 16;
using Node = std::array<int32_t, kFan>;

// For each byte and rank, the position of the set bit that has that rank.
constexpr auto kBitOfRank = [] {
  std::array<std::array<uint8_t, 8>, 256> table{};
  for (unsigned byte = 0; byte < 256; ++byte) {
    for (unsigned bits = byte, rank = 0; bits != 0; bits &= bits - 1) {
      table[byte][rank++] = static_cast<uint8_t>(std::countr_zero(bits));
    }
  }
  return table;
}();

// Without branches, since the ranks are random.
uint32_t bit_of_rank(uint64_t word, uint64_t rank) {
  constexpr uint64_t kOnes = 0x0101010101010101;
  uint64_t counts = word - (word >> 1 & kOnes * 0x55);
  counts = (counts & kOnes * 0x33) + (counts >> 2 & kOnes * 0x33);
  const uint64_t running = ((counts + (counts >> 4)) & kOnes * 0x0f) * kOnes;  // by byte
  const uint64_t passed = ((rank * kOnes | kOnes * 0x80) - running) >> 7 & kOnes;
  const auto shift = static_cast<uint32_t>(passed * kOnes >> 56) * 8;
  return shift + kBitOfRank[word >> shift & 0xff][rank - (running << 8 >> shift & 0xff)];
}

// Moves each search down a level. A level at a time lets their loads overlap.
REPLAYBANK_WIDE void descend(const Node* nodes, uint32_t* places, int32_t* ranks, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const Node& node = nodes[places[i]];
    const uint32_t child = count_at_most(node.data(), ranks[i]) - 1;
    ranks[i] -= node[child];
    places[i] = places[i] * kFan + child;
  }
}

}  // namespace

SlotSet::SlotSet(size_t slots) : words_((slots / 64 + 1) * sizeof(uint64_t)) {
  for (size_t last = slots / 64; last > 0;) {
    last /= kFan;
    levels_.emplace_back((last + 1) * sizeof(Node));
  }
}

void SlotSet::flip(size_t slot) {
  // Read from the right place, it has a one for each later child.
  static constexpr auto kSteps = [] {
    std::array<int32_t, 2 * kFan> steps{};
    std::fill(steps.begin() + kFan, steps.end(), 1);
    return steps;
  }();
  words_.as<uint64_t>()[slot / 64] ^= uint64_t{1} << slot % 64;
  const bool added = contains(slot);
  size_ += added ? 1 : -1;
  size_t place = slot / 64;
  for (const Region& level : levels_) {
    const int32_t* later = &kSteps[kFan - 1 - place % kFan];
    Node& node = level.as<Node>()[place /= kFan];
    if (added) {
      for (int32_t child = 0; child < kFan; ++child) node[child] += later[child];
    } else {
      for (int32_t child = 0; child < kFan; ++child) node[child] -= later[child];
    }
  }
}

size_t SlotSet::rank(size_t slot) const {
  size_t place = slot / 64;
  size_t count = std::popcount(words_.as<uint64_t>()[place] & ((uint64_t{1} << slot % 64) - 1));
  for (const Region& level : levels_) {
    count += level.as<int32_t>()[place];
    place /= kFan;
  }
  return count;
}

void SlotSet::select(std::span<int64_t> ranks) const {
  constexpr size_t kAtOnce = 256;
  for (size_t start = 0; start < ranks.size(); start += kAtOnce) {
    const std::span part = ranks.subspan(start, std::min(kAtOnce, ranks.size() - start));
    uint32_t places[kAtOnce];
    int32_t left[kAtOnce];
    std::fill_n(places, part.size(), 0);
    std::ranges::copy(part, left);
    for (auto level = levels_.rbegin(); level != levels_.rend(); ++level) {
      descend(level->as<Node>(), places, left, part.size());
    }
    for (size_t i = 0; i < part.size(); ++i) {
      part[i] = int64_t{places[i]} * 64 + bit_of_rank(words_.as<uint64_t>()[places[i]], left[i]);
    }
  }
}

}  // namespace replaybank
