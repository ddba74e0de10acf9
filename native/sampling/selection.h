// Draws ids from the eligible steps. Every call catches up with the store first.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "sampling/eligibility.h"
#include "sampling/random.h"

namespace replaybank {

// Throws InputError unless the formula accepts every error. With alpha 0 it takes any finite one.
void require_usable(std::span<const double> errors, const MassFormula& formula);

class Selection {
 public:
  Selection(const Store& store, const Rule& rule) : eligible_(store, rule) {}

  // Makes draws proportional to mass. Precondition: no other call has been made.
  void prioritize(double alpha, double epsilon, double floor, bool track_least);
  // Goes on under another rule, with the same priorities and verdicts. It passes over all the
  // steps.
  void set_rule(const Rule& rule);

  // Records which of these held steps pass a filter. From the first call on only those that pass
  // are eligible, and every new step must be given a verdict before the next draw.
  void filter(std::span<const int64_t> ids, const uint8_t* passes);
  // The ids that passed, in no order. Some may not be held.
  std::vector<int64_t> passing() const;

  const Store& store() const { return eligible_.store; }
  const Rule& rule() const { return eligible_.rule; }
  bool serves(int64_t id) { return eligible_.serves(id); }
  int64_t first_unseen() const { return eligible_.first_unseen(); }
  int64_t count();
  // Precondition: the step is held.
  bool is_eligible(int64_t id);
  // The sum of the eligible steps' masses; each has mass 1 without priorities.
  double total_mass();

  // Returns false, and leaves the generator alone, if there is nothing to draw.
  bool draw(Random& random, std::span<int64_t> ids);
  // The same without replacement or regard to mass. It returns false if there are too few steps.
  bool draw_distinct(Random& random, std::span<int64_t> ids);
  // The eligible ids, oldest first. Precondition: `ids` has count() entries.
  void list(std::span<int64_t> ids);

  // The rest throw InputError without priorities.
  Priorities& priorities();
  float least_mass();
  float highest_mass() { return priorities().highest; }
  void raise_highest(float mass);
  void set_highest(float mass);
  // The largest mass of the held steps, eligible or not; 0 if there are none.
  float highest_held();
  // Writes (mass / least) ** -beta and returns `least`: the smallest mass of these ids, or of all
  // eligible steps if that is tracked. Precondition: the ids are held.
  float weigh(std::span<const int64_t> ids, double beta, float* weights);
  // Returns how many ids were held. Throws before changing anything if an error is unusable.
  // Without priorities, or unless `apply`, it only checks and counts.
  int64_t update(std::span<const int64_t> ids, const double* errors, bool apply);

 private:
  // The ids that the rule's `newest` and `earliest` leave.
  struct Range {
    int64_t first, length;
  };
  Range range();
  // Turns ranks among the eligible steps, oldest first, into their ids.
  void ids_by_rank(std::span<int64_t> ranks) const;
  bool draw_uniform(Random& random, std::span<int64_t> ids);
  bool draw_by_mass(Random& random, std::span<int64_t> ids);

  Eligibility eligible_;
};

}  // namespace replaybank
