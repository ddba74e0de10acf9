// Writing to and reading from the store.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>

#include "bindings/gil.h"
#include "bindings/ring.h"
#include "store/gather.h"
#include "store/halves.h"

namespace replaybank {
namespace {

using namespace nb::literals;

// A fixed choice of outputs, and the nesting in which to return them.
class Gather {
 public:
  // Each output is (source, field, example array).
  Gather(Ring& ring, nb::list outputs, nb::handle nesting)
      : ring_(ring), nesting_(nesting, outputs.size()) {
    for (nb::handle output : outputs) {
      outputs_.push_back({nb::cast<Source>(output[0]), nb::cast<size_t>(output[1]), nullptr});
      row_bytes_ += leaves_.emplace_back(output[2]).bytes();
    }
  }

  // The ids are the package's own arrays, which no other thread can change meanwhile.
  nb::object run(nb::handle first_ids, nb::handle last_ids) {
    const Array<int64_t> firsts(first_ids), lasts(last_ids);
    require(firsts.size() == lasts.size(), "first and last ids differ in number");
    std::vector<nb::object> arrays;
    arrays.reserve(leaves_.size());
    for (const Leaf& leaf : leaves_)
      arrays.push_back(new_array(leaf.type, firsts.shape(), leaf.shape));
    {
      const Locked locked(ring_.store);
      check_layout();
      ring_.store.require_held(firsts.span(), true);
      if (!first_ids.is(last_ids)) ring_.store.require_held(lasts.span(), true);
      for (size_t i = 0; i < arrays.size(); ++i) outputs_[i].data = bytes_of(arrays[i]);
      const std::span<const int64_t> from = firsts.span(), to = lasts.span();
      const size_t bytes = from.size() * row_bytes_;
      const auto copy = is_worth_halving(ring_.store.layout(), bytes) ? gather_in_halves : gather;
      if (!from.empty()) {
        copying(bytes, ring_.store.lock, [&] { copy(ring_.store, outputs_, from, to); });
      }
    }
    return nesting_.build(arrays.data());
  }

 private:
  void check_layout() {
    if (checked_definition_ == ring_.definitions) return;
    for (size_t i = 0; i < outputs_.size(); ++i) {
      require(output_bytes(ring_.store.layout(), outputs_[i].source, outputs_[i].field) ==
                  leaves_[i].bytes(),
              "an output does not match its field");
    }
    checked_definition_ = ring_.definitions;
  }

  Ring& ring_;
  Tree nesting_;
  std::vector<Output> outputs_;
  std::vector<Leaf> leaves_;
  size_t row_bytes_ = 0;
  int64_t checked_definition_ = -1;
};

// Sets one field of held steps (the reward for None), in order, so that of repeated ids the last
// wins.
void overwrite(Ring& ring, std::optional<size_t> field, nb::handle step_ids, nb::handle values) {
  const Array<int64_t> ids(step_ids);
  const Locked locked(ring.store);
  Store& store = ring.store;
  store.require_held(ids.span());
  if (field) {
    require(*field >= store.layout().obs_count, "observations cannot be changed");
    const size_t bytes = output_bytes(store.layout(), Source::Value, *field);
    return store.overwrite(*field, ids.span(), bytes_for(values, bytes * ids.size()));
  }
  const auto* reward = reinterpret_cast<float*>(bytes_for(values, sizeof(float) * ids.size()));
  for (int64_t id : ids.span()) store.head(id).reward = *reward++;
}

// A row for each record in use, with the columns of EpisodeTable in _store/store.py.
nb::object episode_table(Ring& ring, bool only_open) {
  constexpr size_t kColumns = 8;
  std::vector<int64_t> cells;
  {
    const Locked locked(ring.store);
    const Episodes& episodes = ring.store.episodes();
    for (uint32_t record = 0; record < episodes.extent(); ++record) {
      const Episode& e = episodes[record];
      if (e.serial < 0 || (only_open && !e.open())) continue;
      cells.insert(cells.end(), {e.oldest_id, e.last_id, e.held, e.length, static_cast<int>(e.end),
                                 ring.store.stream_of(e), e.serial, record});
    }
  }
  const auto table = Array<int64_t>::of({cells.size() / kColumns, kColumns});
  std::ranges::copy(cells, table.data());
  return table.object();
}

void bind_writes(nb::class_<Ring>& ring) {
  using H = nb::handle;
  const auto any = nb::arg().none();
  ring.def("define", &Ring::define)
      .def(
          "add",
          [](Ring& self, H obs, H action, H reward, H next_obs, H terminated, H truncated, H extras,
             H stream) {
            return self.add({obs, action, reward, next_obs, terminated, truncated, extras, Py_None},
                            stream);
          },
          any, any, any, any, any, any, any, any)
      .def(
          "add_vector",
          [](Ring& self, H obs, H action, H reward, H next_obs, H terminated, H truncated, H extras,
             H next_known, H streams, H where) {
            return self.add_vector(
                {obs, action, reward, next_obs, terminated, truncated, extras, next_known}, streams,
                where);
          },
          any, any, any, any, any, any, any, any, any, any)
      .def(
          "extend",
          [](Ring& self, H obs, H action, H reward, H next_obs, H terminated, H truncated, H extras,
             H next_known, H stream) {
            return self.extend(
                {obs, action, reward, next_obs, terminated, truncated, extras, next_known}, stream);
          },
          any, any, any, any, any, any, any, any, any)
      .def(
          "cut",
          [](Ring& self, std::optional<int64_t> code) {
            const Locked locked(self.store);
            code ? self.store.cut(*code) : self.store.cut_all();
          },
          any)
      .def("clear", locked_call<&Store::clear>)
      .def("note_aliasing",
           [](Ring& self) {
             const Locked locked(self.store);
             self.store.mistakes.note(kAliasedObservations);
           })
      .def("mute_mistakes", [](Ring& self, bool muted) {
        const Locked locked(self.store);
        self.store.mistakes.muted = muted;
      });
}

}  // namespace

void bind_store(nb::module_& module) {
  nb::enum_<Source>(module, "Source")
      .value("VALUE", Source::Value)
      .value("REWARD", Source::Reward)
      .value("TIME", Source::Time)
      .value("EPISODE", Source::Episode)
      .value("STREAM", Source::Stream)
      .value("EPISODE_START", Source::EpisodeStart)
      .value("EPISODE_LENGTH", Source::EpisodeLength)
      .value("NEXT_OBS", Source::NextObs)
      .value("NEXT_VALUE", Source::NextValue)
      .value("TERMINATED", Source::Terminated)
      .value("TRUNCATED", Source::Truncated)
      .value("NEXT_KNOWN", Source::NextKnown);

  nb::class_<Ring> ring(module, "Ring");
  ring.def(nb::init<int64_t, nb::dict, nb::callable>())
      .def("__enter__", [](Ring& self) { acquire(self.store); })
      .def(
          "__exit__",
          [](Ring& self, nb::handle, nb::handle, nb::handle) {
            require(self.store.lock.held_here(), "the lock is not held");
            self.store.lock.unlock();
          },
          nb::arg().none(), nb::arg().none(), nb::arg().none())
      .def_rw("sealed", &Ring::sealed)
      .def_prop_ro("first_id", locked_call<&Store::first_id>)
      .def_prop_ro("next_id", locked_call<&Store::next_id>)
      .def_prop_ro("size", locked_call<&Store::size>)
      .def_prop_ro("history", locked_call<&Store::history>)
      .def_prop_ro("next_serial", locked_call<&Store::next_serial>)
      .def_prop_ro("cuts", locked_call<&Store::cuts>)
      .def_prop_ro("whole_episodes", locked_call<&Store::whole_episodes>)
      .def_prop_ro("nbytes", locked_call<&Store::bytes>)
      .def("require_held",
           [](Ring& self, nb::handle ids) {
             const Locked locked(self.store);
             self.store.require_held(Array<int64_t>(ids).span());
           })
      .def("require_issued",
           [](Ring& self, nb::handle ids) {
             const Locked locked(self.store);
             self.store.require_issued(Array<int64_t>(ids).span());
           })
      .def("overwrite", overwrite, nb::arg().none(), nb::arg(), nb::arg())
      .def("episode_table", episode_table);
  bind_writes(ring);
  bind_sharing(ring);
  bind_pace(ring);

  nb::class_<Gather>(module, "Gather")
      .def(nb::init<Ring&, nb::list, nb::handle>(), nb::keep_alive<1, 2>())
      .def("run", &Gather::run);
}

}  // namespace replaybank
