// A 16-way tree of masses. Sums are recomputed from the children in double precision, so error
// cannot build up, and the tree's contents depend on its leaves alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "platform/region.h"

namespace replaybank {

class SumTree {
 public:
  SumTree(size_t slots, bool track_least);

  // A leaf with its sign bit set keeps its magnitude but has no mass.
  float leaf(size_t slot) const { return leaves_.as<float>()[slot]; }
  void set(size_t slot, float value) {
    leaves_.as<float>()[slot] = value;
    const auto node = static_cast<uint32_t>(slot / kFan);
    if (dirty_.empty() || dirty_.back() != node) dirty_.push_back(node);
  }
  // Brings the sums up to date with the calls to set().
  void commit();

  double total() const { return sums_.back().as<double>()[0]; }
  bool tracks_least() const { return !leasts_.empty(); }
  // The smallest positive leaf, or infinity. Precondition: track_least.
  float least() const;
  // Among the leaves from `first` up to `stop`; 0 if there are none.
  float largest_magnitude(size_t first, size_t stop) const;

  // For each target, the slot at which the running sum passes it; always one with mass.
  // Uses up `targets`. Precondition: total() > 0.
  void find(std::span<double> targets, int64_t* slots) const;

  static constexpr size_t kFan = 16;

 private:
  Region leaves_;
  std::vector<size_t> widths_;  // nodes in each level, from the leaves' parents to the root
  std::vector<Region> sums_, leasts_;
  std::vector<uint32_t> dirty_;
};

}  // namespace replaybank
