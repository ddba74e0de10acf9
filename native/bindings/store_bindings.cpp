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

// A dict of arrays, with an entry for each episode record in use.
nb::dict episode_table(Ring& ring, bool only_open) {
  const Locked locked(ring.store);
  const Episodes& episodes = ring.store.episodes();
  std::vector<uint32_t> records;
  for (uint32_t record = 0; record < episodes.extent(); ++record) {
    const Episode& episode = episodes[record];
    if (episode.serial >= 0 && (!only_open || episode.open())) records.push_back(record);
  }
  auto column = [&](auto value_of) {
    const auto values = Array<int64_t>::of({records.size()});
    std::ranges::transform(records, values.data(), [&](uint32_t record) {
      return static_cast<int64_t>(std::invoke(value_of, episodes[record]));
    });
    return values.object();
  };
  const auto numbers = Array<int64_t>::of({records.size()});
  std::ranges::copy(records, numbers.data());
  // Arrays first: making a dict can start a collection, whose finalisers may write.
  const std::pair<const char*, nb::object> columns[] = {
      {"oldest_id", column(&Episode::oldest_id)},
      {"last_id", column(&Episode::last_id)},
      {"held", column(&Episode::held)},
      {"length", column(&Episode::length)},
      {"end", column(&Episode::end)},
      {"stream", column([&](const Episode& episode) { return ring.store.stream_of(episode); })},
      {"serial", column(&Episode::serial)},
      {"record", numbers.object()}};
  nb::dict table;
  for (const auto& [name, values] : columns) table[name] = values;
  return table;
}

void bind_writes(nb::class_<Ring>& ring) {
  using H = nb::handle;
  const auto any = nb::arg().none();
  ring.def("define", &Ring::define)
      .def(
          "add",
          [](Ring& self, H obs, H action, H reward, H next_obs, H terminated, H truncated, H extras,
             H stream) {
            const Given given{obs,        action,    reward, next_obs,
                              terminated, truncated, extras, Py_None};
            return self.add(given, stream).to_python();
          },
          any, any, any, any, any, any, any, any)
      .def(
          "add_vector",
          [](Ring& self, H obs, H action, H reward, H next_obs, H terminated, H truncated, H extras,
             H next_known, H streams) {
            const Given given{obs,        action,    reward, next_obs,
                              terminated, truncated, extras, next_known};
            return self.add_vector(given, streams, Py_None).to_python();
          },
          any, any, any, any, any, any, any, any, any)
      .def(
          "extend",
          [](Ring& self, H obs, H action, H reward, H next_obs, H terminated, H truncated, H extras,
             H next_known, H stream, bool limited) {
            const Given given{obs,        action,    reward, next_obs,
                              terminated, truncated, extras, next_known};
            return self.extend(given, stream, limited).to_python();
          },
          any, any, any, any, any, any, any, any, any, any)
      .def(
          "cut",
          [](Ring& self, std::optional<int64_t> code) {
            const Locked locked(self.store);
            code ? self.store.cut(*code) : self.store.cut_all();
          },
          any)
      .def("clear", locked_call<&Store::clear>)
      .def("mute_warnings", [](Ring& self, bool muted) {
        const Locked locked(self.store);
        return std::exchange(self.store.warnings.muted, muted);
      });
}

}  // namespace

nb::class_<Ring> bind_store(nb::module_& module) {
  module.attr("HEAD_BYTES") = sizeof(Head);
  module.attr("REFERENCE_BYTES") = sizeof(Reference);
  module.attr("LARGEST_UNCOMPRESSED") = kLargestRowField;
  module.attr("LOWEST_INT_STREAM") = kLowestIntStream;
  nb::enum_<End>(module, "End", nb::is_arithmetic())
      .value("OPEN", End::Open)
      .value("TRUNCATED", End::Truncated)
      .value("TERMINATED", End::Terminated)
      .value("TRUNCATED_NEXT_UNKNOWN", End::TruncatedNextUnknown)
      .value("TERMINATED_NEXT_UNKNOWN", End::TerminatedNextUnknown);
  nb::enum_<Declined>(module, "Declined")
      .value("NEEDS_CONVERTING", Declined::NeedsConverting)
      .value("SEALED", Declined::Sealed)
      .value("SHUT_DOWN", Declined::ShutDown)
      .value("RATE_LIMITED", Declined::RateLimited);
  nb::enum_<Source>(module, "Quantity")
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
  return ring;
}

}  // namespace replaybank
