#include "sampling/selection.h"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <vector>

#include "errors.h"

namespace replaybank {
namespace {

// While at least one step in this many is eligible, trying again is cheaper than ranking.
constexpr size_t kSparsestForRejection = 4;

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

void Selection::prioritize(double alpha, double epsilon, bool track_least) {
  require(eligible_.slots.size() == 0, "priorities must be chosen before the first draw");
  require(std::min(rule().newest, rule().earliest) >= kUnlimited,
          "a range of ids needs equal masses");
  eligible_.priorities.emplace(store().capacity(), MassFormula(alpha, epsilon), track_least);
}

Selection::Range Selection::range() {
  eligible_.catch_up();
  const SlotSet& slots = eligible_.slots;
  const int64_t first = std::max(store().first_id(), store().next_id() - rule().newest);
  const int64_t length = std::min(store().next_id(), rule().earliest) - first;
  if (length <= 0) return {first, 0, 0, 0};
  const size_t begin = store().slot_of(first), last = store().slot_of(first + length - 1);
  const size_t first_rank = slots.rank(begin);
  const size_t wrapped = last < begin ? slots.size() : 0;
  return {first, length, first_rank, slots.rank(last + 1) + wrapped - first_rank};
}

int64_t Selection::id_by_rank(const Range& range, size_t rank) const {
  const SlotSet& slots = eligible_.slots;
  rank += range.first_rank;
  return store().id_at(slots.select(rank >= slots.size() ? rank - slots.size() : rank));
}

int64_t Selection::count() { return static_cast<int64_t>(range().count); }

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
  const auto length = static_cast<size_t>(from.length);
  if (from.count == 0) return false;
  if (from.count == length) {
    for (int64_t& id : ids) id = from.first + random.below(from.length);
  } else if (from.count * kSparsestForRejection >= length) {
    for (size_t i = 0; i < ids.size();) {
      ids[i] = from.first + random.below(from.length);
      i += eligible_.slots.contains(store().slot_of(ids[i]));
    }
  } else {
    for (int64_t& id : ids) id = id_by_rank(from, random.below(from.count));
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
  if (from.count * 64 < static_cast<size_t>(from.length)) {
    for (size_t rank = 0; rank < ids.size(); ++rank) ids[rank] = id_by_rank(from, rank);
    return;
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
