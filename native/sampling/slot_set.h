// A set of slots that can count and index its members in logarithmic time: a bitmap under a 16-way
// tree. Each node has, for each of its children, the number of members in the children before it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "platform/region.h"

namespace replaybank {

class SlotSet {
 public:
  explicit SlotSet(size_t slots);

  size_t size() const { return size_; }
  bool contains(size_t slot) const { return words_.as<uint64_t>()[slot / 64] >> slot % 64 & 1; }
  void set(size_t slot, bool member) {
    if (contains(slot) != member) flip(slot);
  }

  // How many members are below `slot`, which may be one past the last.
  size_t rank(size_t slot) const;
  // Replaces each rank with the member that has it. Precondition: all are below size().
  void select(std::span<int64_t> ranks) const;

 private:
  void flip(size_t slot);

  size_t size_ = 0;
  Region words_;
  std::vector<Region> levels_;  // from the words' parents to the root
};

}  // namespace replaybank
