#include "sampling/selection.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>
#include <sstream>
#include <unordered_set>
#include <utility>
#include <vector>

#include "errors.h"

namespace replaybank {
namespace {

// While at least one step in this many is eligible, trying again is cheaper than ranking.
constexpr int64_t kSparsestForRejection = 4;
// To draw more than one step in this many, shuffling them is cheaper than rejecting repeats.
constexpr size_t kSparsestForShuffle = 16;

[[noreturn]] void throw_unusable(double error, size_t index) {
  std::ostringstream message;
  message << "errors[" << index << "] is " << error << ", which is "
          << (std::isfinite(error) ? "too large for" : "not usable as")
          << " a priority; no priority was changed";
  throw InputError(message.str());
}

}  // namespace

void require_usable(std::span<const double> errors, const MassFormula& formula) {
  for (size_t i = 0; i < errors.size(); ++i) {
    if (!formula.accepts(errors[i])) throw_unusable(errors[i], i);
  }
}

void Selection::prioritize(double alpha, double epsilon, double floor, bool track_least) {
  require(eligible_.slots.size() == 0, "priorities must be chosen before the first draw");
  eligible_.priorities.emplace(store().capacity(), MassFormula(alpha, epsilon, floor), track_least);
}

void Selection::set_rule(const Rule& rule) {
  eligible_.catch_up();
  Eligibility next(store(), rule);
  next.catch_up();
  next.passing = std::move(eligible_.passing);
  next.priorities = std::move(eligible_.priorities);
  for (int64_t id = store().first_id(); id < store().next_id(); ++id) {
    const size_t slot = store().slot_of(id);
    if (next.passing && !next.passing->contains(slot)) next.slots.set(slot, false);
    if (next.priorities) next.priorities->set_eligible(slot, next.slots.contains(slot));
  }
  if (next.priorities) next.priorities->tree.commit();
  std::destroy_at(&eligible_);  // it holds a reference, so it cannot be assigned
  std::construct_at(&eligible_, std::move(next));
}

void Selection::filter(std::span<const int64_t> ids, const uint8_t* passes) {
  store().require_held(ids);
  if (!eligible_.passing) eligible_.passing.emplace(store().capacity());
  eligible_.catch_up();
  for (int64_t id : ids) eligible_.filter(id, *passes++);
  if (eligible_.priorities) eligible_.priorities->tree.commit();
}

std::vector<int64_t> Selection::passing() const {
  std::vector<int64_t> ids;
  if (eligible_.passing) ids.resize(eligible_.passing->size());
  std::iota(ids.begin(), ids.end(), 0);
  if (eligible_.passing) eligible_.passing->select(ids);
  for (int64_t& id : ids) id = store().id_at(static_cast<size_t>(id));
  return ids;
}

Selection::Range Selection::range() {
  eligible_.catch_up();
  const int64_t first = eligible_.first_in_range();
  return {first, std::min(store().next_id(), rule().earliest) - first};
}

void Selection::ids_by_rank(std::span<int64_t> ranks) const {
  const SlotSet& slots = eligible_.slots;
  const auto size = static_cast<int64_t>(slots.size());
  const auto oldest = static_cast<int64_t>(slots.rank(store().slot_of(store().first_id())));
  for (int64_t& rank : ranks) rank += rank + oldest >= size ? oldest - size : oldest;
  slots.select(ranks);
  for (int64_t& slot : ranks) slot = store().id_at(static_cast<size_t>(slot));
}

int64_t Selection::count() {
  eligible_.catch_up();
  return static_cast<int64_t>(eligible_.slots.size());
}

bool Selection::is_eligible(int64_t id) {
  eligible_.catch_up();
  return eligible_.slots.contains(store().slot_of(id));
}

double Selection::total_mass() {
  return eligible_.priorities ? priorities().tree.total() : static_cast<double>(count());
}

bool Selection::draw(Random& random, std::span<int64_t> ids) {
  Random local = random;  // a copy stays in registers
  const bool drawn = eligible_.priorities ? draw_by_mass(local, ids) : draw_uniform(local, ids);
  random = local;
  return drawn;
}

bool Selection::draw_uniform(Random& random, std::span<int64_t> ids) {
  const Range from = range();
  const int64_t eligible = count();
  if (eligible == 0) return false;
  if (eligible == from.length) {
    for (int64_t& id : ids) id = from.first + random.below(from.length);
  } else if (eligible * kSparsestForRejection >= from.length) {
    const Store::Rows rows = store().rows();
    for (size_t i = 0; i < ids.size();) {
      const int64_t id = from.first + random.below(from.length);
      const bool found = eligible_.slots.contains(rows.slot_of(id));
      ids[i] = id;
      i += found;
    }
  } else {
    for (int64_t& rank : ids) rank = random.below(eligible);
    ids_by_rank(ids);
  }
  return true;
}

bool Selection::draw_distinct(Random& random, std::span<int64_t> ids) {
  const auto eligible = static_cast<size_t>(count());
  if (eligible < ids.size()) return false;
  if (ids.size() * kSparsestForShuffle >= eligible) {
    std::vector<int64_t> left(eligible);
    list(left);
    for (int64_t& id : ids) {
      id = std::exchange(left[random.below(std::ssize(left))], left.back());
      left.pop_back();
    }
    return true;
  }
  std::unordered_set<int64_t> taken(ids.size());
  for (std::span rest = ids; !rest.empty(); rest = ids.subspan(taken.size())) {
    draw_uniform(random, rest);
    for (int64_t id : rest) {
      if (taken.insert(id).second) ids[taken.size() - 1] = id;
    }
  }
  return true;
}

bool Selection::draw_by_mass(Random& random, std::span<int64_t> ids) {
  const SumTree& tree = priorities().tree;
  const double total = tree.total();
  if (!(total > 0)) return false;
  std::vector<double> targets(ids.size());
  for (double& target : targets) target = random.unit() * total;
  tree.find(targets, ids.data());
  for (int64_t& id : ids) id = store().id_at(static_cast<size_t>(id));
  return true;
}

void Selection::list(std::span<int64_t> ids) {
  const Range from = range();
  if (count() * 64 < from.length) {
    std::iota(ids.begin(), ids.end(), 0);
    return ids_by_rank(ids);
  }
  int64_t id = from.first;
  for (size_t i = 0; i < ids.size(); ++id) {
    ids[i] = id;
    i += eligible_.slots.contains(store().slot_of(id));
  }
}

Priorities& Selection::priorities() {
  require(eligible_.priorities.has_value(), "this selection has no priorities");
  eligible_.catch_up();
  return *eligible_.priorities;
}

float Selection::least_mass() {
  require(priorities().tree.tracks_least(), "this selection does not track its least mass");
  return priorities().tree.least();
}

void Selection::raise_highest(float mass) {
  float& highest = priorities().highest;
  if (std::isfinite(mass)) highest = std::max(highest, mass);
}

void Selection::set_highest(float mass) {
  require(mass > 0 && mass < INFINITY, "the mass is not usable");
  priorities().highest = priorities().formula.start_at(mass);
}

float Selection::highest_held() {
  const SumTree& tree = priorities().tree;
  const auto capacity = static_cast<size_t>(store().capacity());
  const size_t first = store().slot_of(store().first_id()), stop = first + store().size();
  return std::max(tree.largest_magnitude(first, std::min(stop, capacity)),
                  tree.largest_magnitude(0, stop - std::min(stop, capacity)));
}

float Selection::weigh(std::span<const int64_t> ids, double beta, float* weights) {
  const SumTree& tree = priorities().tree;
  float least = tree.tracks_least() ? tree.least() : INFINITY;
  for (size_t i = 0; i < ids.size(); ++i) {
    weights[i] = tree.leaf(store().slot_of(ids[i]));
    least = std::min(least, weights[i]);
  }
  const auto exponent = static_cast<float>(beta);
  for (size_t i = 0; i < ids.size(); ++i) weights[i] = std::pow(least / weights[i], exponent);
  return least;
}

int64_t Selection::update(std::span<const int64_t> ids, const double* errors, bool apply) {
  store().require_issued(ids);
  const bool by_mass = eligible_.priorities.has_value();
  require_usable({errors, ids.size()}, by_mass ? eligible_.priorities->formula : MassFormula(0, 0));
  if (by_mass && apply) {
    Priorities& target = priorities();
    for (size_t i = 0; i < ids.size(); ++i) {
      if (!store().holds(ids[i])) continue;
      target.assign(store().slot_of(ids[i]), target.formula.mass_of(errors[i]));
    }
    target.tree.commit();
  }
  return std::ranges::count_if(ids, [&](int64_t id) { return store().holds(id); });
}

}  // namespace replaybank
