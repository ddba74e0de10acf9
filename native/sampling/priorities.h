// Each slot's mass, priority ** alpha. A step that is not eligible keeps its priority for later.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstddef>

#include "sampling/sum_tree.h"

namespace replaybank {

// Turns an error into a mass: (max(abs(error), floor) + epsilon) ** alpha.
class MassFormula {
 public:
  MassFormula(double alpha, double epsilon, double floor = 0)
      : alpha_(alpha),
        epsilon_(epsilon),
        floor_(floor),
        largest_priority_(std::fmin(std::pow(1e38, 1 / alpha), DBL_MAX)) {}

  // False for NaN, and if the mass would be beyond single precision. The floor must pass too.
  bool accepts(double error) const { return std::fabs(error) + epsilon_ <= largest_priority_; }

  float mass_of(double error) const {
    const double priority = std::max(std::fabs(error), floor_) + epsilon_;
    if (priority > 1e-30 && priority < 1e30 && alpha_ <= 1) [[likely]] {
      return std::pow(static_cast<float>(priority), static_cast<float>(alpha_));
    }
    const double mass = std::pow(priority, alpha_);
    return static_cast<float>(priority > 0 ? std::fmax(mass, 1e-37) : mass);
  }

  // No step may start below the floor, or it would rank under those whose error is 0.
  float start_at(float mass) const { return floor_ > 0 ? std::max(mass, mass_of(0)) : mass; }

 private:
  double alpha_, epsilon_, floor_, largest_priority_;
};

class Priorities {
 public:
  Priorities(size_t slots, MassFormula formula, bool track_least)
      : formula(formula), tree(slots, track_least) {}

  void start_over(size_t slots) {
    tree = SumTree(slots, tree.tracks_least());
    highest = formula.start_at(1);
  }

  void admit(size_t slot, bool eligible) { tree.set(slot, eligible ? highest : -highest); }
  void set_eligible(size_t slot, bool eligible) {
    tree.set(slot, std::copysign(tree.leaf(slot), eligible ? 1.0f : -1.0f));
  }
  void assign(size_t slot, float mass) {
    tree.set(slot, std::copysign(mass, tree.leaf(slot)));
    if (mass > highest) highest = mass;
  }

  MassFormula formula;
  SumTree tree;
  // New steps start at it, and any larger mass that is assigned raises it.
  float highest = formula.start_at(1);
};

}  // namespace replaybank
