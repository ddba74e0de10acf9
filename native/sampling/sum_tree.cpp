#include "sampling/sum_tree.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "bytes.h"

namespace replaybank {
namespace {

constexpr size_t kFan = SumTree::kFan;
constexpr size_t kLanes = 4;

double mass(float leaf) { return leaf > 0 ? leaf : 0.0f; }
double mass(double sum) { return sum; }

// A node's children are read as four lanes (child c is in lane c % 4), which compilers add as
// vectors. The running sum goes lane by lane, in the same order whatever the vectors' width.
struct Lanes {
  double sum[kLanes];

  template <class T>
  explicit Lanes(const T* children) {
    double masses[kFan];
    for (size_t c = 0; c < kFan; ++c) masses[c] = mass(children[c]);
    for (size_t lane = 0; lane < kLanes; ++lane) {
      sum[lane] = (masses[lane] + masses[lane + 4]) + (masses[lane + 8] + masses[lane + 12]);
    }
  }
  double total() const { return (sum[0] + sum[2]) + (sum[1] + sum[3]); }
};

// Which of four masses, the first three given, holds the target; reduces it by those before.
size_t pick_of_four(double a, double b, double c, double& target) {
  const double before[] = {0, a, a + b, a + b + c};
  const size_t index = (target >= before[1]) + (target >= before[2]) + (target >= before[3]);
  target -= before[index];
  return index;
}

template <class T>
size_t pick_child(const T* children, double& target) {
  const Lanes lanes(children);
  const size_t lane = pick_of_four(lanes.sum[0], lanes.sum[1], lanes.sum[2], target);
  const T* in_lane = children + lane;
  size_t child =
      lane + kLanes * pick_of_four(mass(in_lane[0]), mass(in_lane[4]), mass(in_lane[8]), target);
  // Rounding can carry a target past the last child that has mass.
  while (!(children[child] > 0)) [[unlikely]] {
    child = (child + kFan - 1) % kFan;
  }
  return child;
}

template <class T, class Below>
REPLAYBANK_WIDE void descend(std::span<double> targets, int64_t* nodes, const T* children,
                             const Below* grandchildren) {
  for (size_t i = 0; i < targets.size(); ++i) {
    nodes[i] = nodes[i] * kFan + pick_child(children + nodes[i] * kFan, targets[i]);
    if (!grandchildren) continue;
    prefetch_line(grandchildren + nodes[i] * kFan);
    prefetch_line(grandchildren + nodes[i] * kFan + kFan - 1);
  }
}

template <class T>
REPLAYBANK_WIDE void add_up(const T* children, std::span<const uint32_t> nodes, double* sums) {
  for (size_t node : nodes) sums[node] = Lanes(children + node * kFan).total();
}

// Zero stands for "none", which is also what untouched pages hold.
float least_positive(const float* values) {
  float least = INFINITY;
  for (size_t c = 0; c < kFan; ++c) least = std::min(least, values[c] > 0 ? values[c] : INFINITY);
  return least < INFINITY ? least : 0;
}

}  // namespace

SumTree::SumTree(size_t slots, bool track_least) : leaves_(round_up(slots, kFan) * sizeof(float)) {
  do {
    slots = (slots + kFan - 1) / kFan;
    widths_.push_back(slots);
    sums_.emplace_back(round_up(slots, kFan) * sizeof(double));
    if (track_least) leasts_.emplace_back(round_up(slots, kFan) * sizeof(float));
  } while (slots > 1);
}

float SumTree::least() const {
  const float least = leasts_.back().as<float>()[0];
  return least > 0 ? least : INFINITY;
}

// Magnitudes are in the order of their bits, and compilers vectorize a maximum of integers.
float SumTree::largest_magnitude(size_t first, size_t stop) const {
  int32_t largest = 0;
  for (size_t slot = first; slot < stop; ++slot) {
    largest = std::max(largest, std::bit_cast<int32_t>(leaf(slot)) & INT32_MAX);
  }
  return std::bit_cast<float>(largest);
}

void SumTree::commit() {
  for (size_t level = 0; level < widths_.size(); ++level) {
    if (dirty_.size() > widths_[level]) {
      dirty_.resize(widths_[level]);
      std::iota(dirty_.begin(), dirty_.end(), 0);
    }
    if (level == 0) {
      add_up(leaves_.as<float>(), dirty_, sums_[0].as<double>());
    } else {
      add_up(sums_[level - 1].as<double>(), dirty_, sums_[level].as<double>());
    }
    for (uint32_t& node : dirty_) {
      if (tracks_least()) {
        const Region& below = level == 0 ? leaves_ : leasts_[level - 1];
        leasts_[level].as<float>()[node] = least_positive(below.as<float>() + node * kFan);
      }
      node /= kFan;
    }
    dirty_.erase(std::unique(dirty_.begin(), dirty_.end()), dirty_.end());
  }
  dirty_.clear();
}

// The whole batch descends one level at a time, so that its cache misses overlap.
void SumTree::find(std::span<double> targets, int64_t* nodes) const {
  std::fill_n(nodes, targets.size(), 0);
  for (size_t level = sums_.size() - 1; level > 1; --level) {
    descend(targets, nodes, sums_[level - 1].as<double>(), sums_[level - 2].as<double>());
  }
  if (sums_.size() > 1) descend(targets, nodes, sums_[0].as<double>(), leaves_.as<float>());
  descend(targets, nodes, leaves_.as<float>(), static_cast<const float*>(nullptr));
}

}  // namespace replaybank
