// Drawing ids, and priorities.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>

#include "bindings/ring.h"
#include "sampling/selection.h"

namespace replaybank {
namespace {

using namespace nb::literals;

// A selection, with the store whose rate limit its draws can be charged to.
struct BoundSelection : Selection {
  BoundSelection(Store& store, const Rule& rule) : Selection(store, rule), charged(store) {}
  Store& charged;
};

// Every call holds the store's lock, which thereby guards the selection too.
template <auto Method, class... Args>
auto locked_call(BoundSelection& self, Args... args) {
  const Locked locked(self.store());
  Selection& selection = self;
  return (selection.*Method)(args...);
}

template <auto Draw>
nb::object draw(BoundSelection& self, Random& random, size_t count) {
  const auto ids = Array<int64_t>::of({count});
  const Locked locked(self.store());
  Selection& selection = self;
  return (selection.*Draw)(random, ids.span()) ? ids.object() : nb::none();
}

// As draw, within the rate limit and charged to it.
template <auto Draw>
nb::object draw_limited(BoundSelection& self, Random& random, size_t count) {
  Store& store = self.charged;
  const Locked locked(store);
  RateLimiter& limiter = store.rate_limiter;
  if (!limiter.admits_draw(store.size())) return nb::none();
  nb::object ids = draw<Draw>(self, random, count);
  if (limiter.limited() && !ids.is_none()) {
    limiter.note_draw(count);
    store.commit();
  }
  return ids;
}

void take_rule(BoundSelection& self, const BoundSelection& other) {
  const Locked locked(self.store());
  self.set_rule(other.rule());
}

nb::object eligible(BoundSelection& self, nb::handle step_ids) {
  const Array<int64_t> ids(step_ids);
  const Array<uint8_t> found(ids.shape());
  const Locked locked(self.store());
  self.store().require_held(ids.span());
  std::ranges::transform(ids.span(), found.data(),
                         [&](int64_t id) { return self.is_eligible(id); });
  return found.object();
}

nb::object list_ids(BoundSelection& self) {
  const Locked locked(self.store());
  const auto ids = Array<int64_t>::of({static_cast<size_t>(self.count())});
  self.list(ids.span());
  return ids.object();
}

void filter(BoundSelection& self, nb::handle step_ids, nb::handle verdicts) {
  const Array<int64_t> ids(step_ids);
  const Array<uint8_t> passes(verdicts);
  require(ids.size() == passes.size(), "ids and verdicts differ in number");
  const Locked locked(self.store());
  self.filter(ids.span(), passes.data());
}

nb::object passing(BoundSelection& self) {
  const Locked locked(self.store());
  return as_array(self.passing());
}

// Those that have a row, in order; None if none has.
nb::object served(BoundSelection& self, Random&, nb::handle step_ids) {
  const Array<int64_t> ids(step_ids);
  const Locked locked(self.store());
  const auto found = Array<int64_t>::of({ids.size()});
  size_t count = 0;
  for (int64_t id : ids.span()) {
    if (self.serves(id)) found.data()[count++] = id;
  }
  if (count == 0) return nb::none();
  return count == ids.size() ? found.object() : as_array(found.span().first(count));
}

nb::tuple weigh(BoundSelection& self, nb::handle step_ids, double beta) {
  const Array<int64_t> ids(step_ids);
  const Array<float> weights(ids.shape());
  const Locked locked(self.store());
  self.store().require_held(ids.span());
  return nb::make_tuple(weights.object(), self.weigh(ids.span(), beta, weights.data()));
}

int64_t update(BoundSelection& self, nb::handle step_ids, nb::handle step_errors, bool apply) {
  const Array<int64_t> ids(step_ids);
  const Array<double> errors(step_errors);
  require(ids.size() == errors.size(), "ids and errors differ in number");
  const Locked locked(self.store());
  return self.update(ids.span(), errors.data(), apply);
}

int64_t step_at(BoundSelection& self, double mass) {
  const Locked locked(self.store());
  const SumTree& tree = self.priorities().tree;
  require(tree.total() > 0, "no step has mass");
  int64_t slot;
  tree.find({&mass, 1}, &slot);
  return self.store().id_at(static_cast<size_t>(slot));
}

nb::object masses(BoundSelection& self, nb::handle step_ids) {
  const Array<int64_t> ids(step_ids);
  const Array<float> found(ids.shape());
  const Locked locked(self.store());
  self.store().require_held(ids.span());
  const SumTree& tree = self.priorities().tree;
  std::ranges::transform(ids.span(), found.data(), [&](int64_t id) {
    return std::fabs(tree.leaf(self.store().slot_of(id)));
  });
  return found.object();
}

void set_masses(BoundSelection& self, nb::handle step_ids, nb::handle step_masses) {
  const Array<int64_t> ids(step_ids);
  const Array<float> given(step_masses);
  require(ids.size() == given.size() &&
              std::ranges::all_of(given.span(),
                                  [](float mass) { return mass >= 0 && mass < INFINITY; }),
          "the masses are not usable");
  const Locked locked(self.store());
  self.store().require_held(ids.span());
  Priorities& priorities = self.priorities();
  for (size_t i = 0; i < ids.size(); ++i) {
    priorities.assign(self.store().slot_of(ids.data()[i]), given.data()[i]);
  }
  priorities.tree.commit();
}

void check_errors(nb::handle errors, double alpha, double epsilon) {
  const Array<double> values(errors);
  require_usable(values.span(), MassFormula(alpha, epsilon));
}

// In place.
void shuffle(Random& random, nb::handle step_ids) {
  const std::span<int64_t> ids = Array<int64_t>(writable(step_ids)).span();
  for (size_t left = ids.size(); left > 1; --left)
    std::swap(ids[left - 1], ids[random.below(left)]);
}

// Keeps a share of the ids, each choice of them alike, and pads the others in place. A fraction of
// an id is rounded at random. Returns the mask of those that are now not padding.
nb::object thin(Random& random, nb::handle step_ids, double share) {
  require(share >= 0 && share <= 1, "the share must be between 0 and 1");
  const Array<int64_t> ids(writable(step_ids));
  const Array<uint8_t> mask(ids.shape());
  auto left = static_cast<int64_t>(ids.size());
  auto wanted = static_cast<int64_t>(static_cast<double>(left) * share + random.unit());
  uint8_t* real = mask.data();
  for (int64_t& id : ids.span()) {
    const bool kept = random.below(left--) < wanted;
    wanted -= kept;
    id |= kept - 1;
    *real++ = id != kPadding;
  }
  return mask.object();
}

BoundSelection* make_selection(Ring& ring, const std::map<End, int64_t>& excluded_tail,
                               bool needs_whole, int64_t stride, int64_t within, int64_t newest,
                               int64_t earliest, bool needs_previous, int64_t run) {
  Rule rule{{}, needs_whole, stride, within, newest, std::max<int64_t>(earliest, 0), needs_previous,
            run};
  for (const auto& [end, steps] : excluded_tail) {
    const auto place = static_cast<size_t>(-static_cast<int64_t>(end));
    require(place < kEndCount && steps >= 0, "invalid rule");
    rule.excluded_tail[place] = steps;
  }
  require(stride >= 1 && newest >= 0, "invalid rule");
  return new BoundSelection(ring.store, rule);
}

}  // namespace

void bind_sampling(nb::module_& module, nb::class_<Ring>& ring) {
  module.attr("UNLIMITED") = kUnlimited;
  module.def("check_errors", check_errors);
  ring.def("selection", make_selection, "excluded_tail"_a, "needs_whole"_a, "stride"_a, "within"_a,
           "newest"_a, "earliest"_a, "needs_previous"_a, "run"_a, nb::keep_alive<0, 1>());

  nb::class_<Random>(module, "Random")
      .def("__init__",
           [](Random* self, std::array<uint64_t, 4> state) {
             require(std::ranges::max(state) > 0, "the generator's state is all zero");
             new (self) Random{state};
           })
      .def_ro("state", &Random::state)
      .def("shuffle", shuffle)
      .def("thin", thin);

  nb::class_<BoundSelection>(module, "Selection")
      .def("prioritize", locked_call<&Selection::prioritize, double, double, double, bool>)
      .def("take_rule", take_rule)
      .def("first_unseen", locked_call<&Selection::first_unseen>)
      .def("count", locked_call<&Selection::count>)
      .def("total_mass", locked_call<&Selection::total_mass>)
      .def("least_mass", locked_call<&Selection::least_mass>)
      .def("highest_mass", locked_call<&Selection::highest_mass>)
      .def("raise_highest", locked_call<&Selection::raise_highest, float>)
      .def("set_highest", locked_call<&Selection::set_highest, float>)
      .def("highest_held", locked_call<&Selection::highest_held>)
      .def("masses", masses)
      .def("set_masses", set_masses)
      .def("draw", draw<&Selection::draw>)
      .def("draw_limited", draw_limited<&Selection::draw>)
      .def("draw_distinct", draw_limited<&Selection::draw_distinct>)
      .def("eligible", eligible)
      .def("list", list_ids)
      .def("filter", filter)
      .def("passing", passing)
      .def("served", served)
      .def("weigh", weigh)
      .def("update", update)
      .def("step_at", step_at);
}

}  // namespace replaybank
