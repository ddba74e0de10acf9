// Drawing ids, and priorities.
#include <nanobind/stl/array.h>

#include "bindings/ring.h"
#include "sampling/selection.h"

namespace replaybank {
namespace {

using namespace nb::literals;

// Every call holds the store's lock, which thereby guards the selection too.
template <auto Method>
auto held_call(Selection& selection) {
  const Locked locked(selection.store());
  return (selection.*Method)();
}

nb::object draw(Selection& self, Random& random, size_t count) {
  const auto ids = Array<int64_t>::of({count});
  const Locked locked(self.store());
  return self.draw(random, ids.span()) ? ids.object() : nb::none();
}

// As draw, within the rate limit and charged to it.
nb::object draw_paced(Selection& self, Ring& ring, Random& random, size_t count) {
  const Locked locked(ring.store);
  Pace& pace = ring.store.pace;
  if (!pace.admits_draw(ring.store.size())) return nb::none();
  nb::object ids = draw(self, random, count);
  if (pace.limited() && !ids.is_none()) {
    pace.note_draw(count);
    ring.store.commit();
  }
  return ids;
}

nb::object list_ids(Selection& self) {
  const Locked locked(self.store());
  const auto ids = Array<int64_t>::of({static_cast<size_t>(self.count())});
  self.list(ids.span());
  return ids.object();
}

nb::object serves(Selection& self, nb::handle step_ids) {
  const Array<int64_t> ids(step_ids);
  const Array<uint8_t> served(ids.shape());
  const Locked locked(self.store());
  const Store& store = self.store();
  std::ranges::transform(ids.span(), served.data(), [&](int64_t id) {
    if (!store.holds(id)) return false;
    const Episode& episode = store.episodes()[store.head(id).episode];
    return self.rule().serves(episode, episode.time_of(store.head(id)));
  });
  return served.object();
}

nb::tuple weigh(Selection& self, nb::handle step_ids, double beta) {
  const Array<int64_t> ids(step_ids);
  const Array<float> weights(ids.shape());
  const Locked locked(self.store());
  self.store().require_held(ids.span());
  return nb::make_tuple(weights.object(), self.weigh(ids.span(), beta, weights.data()));
}

int64_t update(Selection& self, nb::handle step_ids, nb::handle step_errors, bool apply) {
  const Array<int64_t> ids(step_ids);
  const Array<double> errors(step_errors);
  require(ids.size() == errors.size(), "ids and errors differ in number");
  const Locked locked(self.store());
  return self.update(ids.span(), errors.data(), apply);
}

int64_t step_at(Selection& self, double mass) {
  const Locked locked(self.store());
  const SumTree& tree = self.priorities().tree;
  require(tree.total() > 0, "no step has mass");
  int64_t slot;
  tree.find({&mass, 1}, &slot);
  return self.store().id_at(static_cast<size_t>(slot));
}

// In place.
void shuffle(Random& random, nb::handle step_ids) {
  const std::span<int64_t> ids = Array<int64_t>(step_ids).span();
  for (size_t left = ids.size(); left > 1; --left)
    std::swap(ids[left - 1], ids[random.below(left)]);
}

// Keeps a share of the ids, each choice of them alike, and pads the others in place. A fraction of
// an id is rounded at random. Returns the mask of those that are now not padding.
nb::object thin(Random& random, nb::handle step_ids, double share) {
  require(share >= 0 && share <= 1, "the share must be between 0 and 1");
  const Array<int64_t> ids(step_ids);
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

void make_selection(Selection* self, Ring& ring, std::array<int64_t, kEndCount> holdback,
                    bool needs_whole, int64_t stride, int64_t within, int64_t newest,
                    int64_t earliest) {
  require(stride >= 1 && newest >= 0 && std::ranges::min(holdback) >= 0, "invalid rule");
  new (self) Selection(ring.store, {holdback, needs_whole, stride, within, newest, earliest});
}

}  // namespace

void bind_sampling(nb::module_& module) {
  nb::class_<Random>(module, "Random")
      .def("__init__",
           [](Random* self, std::array<uint64_t, 4> state) {
             require(std::ranges::max(state) > 0, "the generator's state is all zero");
             new (self) Random{state};
           })
      .def_ro("state", &Random::state)
      .def("shuffle", shuffle)
      .def("thin", thin);

  nb::class_<Selection>(module, "Selection")
      .def("__init__", make_selection, "ring"_a, "holdback"_a, "needs_whole"_a, "stride"_a,
           "within"_a, "newest"_a, "earliest"_a, nb::keep_alive<1, 2>())
      .def("prioritize",
           [](Selection& self, double alpha, double epsilon, bool track_least) {
             const Locked locked(self.store());
             self.prioritize(alpha, epsilon, track_least);
           })
      .def("first_unseen", held_call<&Selection::first_unseen>)
      .def("count", held_call<&Selection::count>)
      .def("total_mass", held_call<&Selection::total_mass>)
      .def("least_mass", held_call<&Selection::least_mass>)
      .def("raise_highest",
           [](Selection& self, float mass) {
             const Locked locked(self.store());
             float& highest = self.priorities().highest;
             return highest = std::isfinite(mass) ? std::max(highest, mass) : highest;
           })
      .def("draw", draw)
      .def("draw_paced", draw_paced)
      .def("list", list_ids)
      .def("serves", serves)
      .def("weigh", weigh)
      .def("update", update)
      .def("step_at", step_at);
}

}  // namespace replaybank
