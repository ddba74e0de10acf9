// Writing to and reading from the store.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>

#include "bindings/ring.h"
#include "bytes.h"
#include "sampling/timesteps.h"
#include "store/gather.h"

namespace replaybank {
namespace {

// A fixed choice of outputs, and the nesting in which to return them.
class Gather {
 public:
  // Each output is (quantity, field, example array).
  Gather(Ring& ring, nb::list outputs, nb::handle nesting)
      : ring_(ring), nesting_(nesting, outputs.size()) {
    for (nb::handle output : outputs) {
      outputs_.push_back({nb::cast<Quantity>(output[0]), nb::cast<size_t>(output[1]), nullptr});
      row_bytes_ += leaves_.emplace_back(output[2]).bytes();
    }
  }

  // The ids are arrays private to the package, which no other thread can change meanwhile.
  nb::object run(nb::handle first_ids, nb::handle last_ids) {
    return gathered(first_ids, last_ids, {});
  }

  // As run(), except for outputs whose target is not None but (array, rows): the values of the ids
  // at index i of their first axis go to array[rows[i]], and that array is the output.
  nb::object run_into(nb::handle first_ids, nb::handle last_ids, nb::list target_list) {
    require(target_list.size() == leaves_.size(), "targets and outputs differ in number");
    std::vector<Target> targets(leaves_.size());
    for (size_t i = 0; i < targets.size(); ++i) {
      if (const nb::object given = target_list[i]; !given.is_none()) {
        targets[i] =
            target(i, Array<int64_t>(first_ids), given[0], Array<int64_t>(nb::object(given[1])));
      }
    }
    return gathered(first_ids, last_ids, targets);
  }

 private:
  struct Target {
    nb::object array;
    std::vector<size_t> places;  // of each id's value
  };

  Target target(size_t output, const Array<int64_t>& ids, nb::object array,
                const Array<int64_t>& rows) const {
    const Quantity quantity = outputs_[output].quantity;
    require(quantity == Quantity::Value || quantity == Quantity::NextObs ||
                quantity == Quantity::NextValue,
            "only a field's values can have a target");
    PyArrayObject* plain = plain_array(writable(array).ptr());
    require(PyArray_NDIM(plain) > 0 && rows.size() > 0 && ids.size() % rows.size() == 0,
            "the rows do not match the ids");
    const size_t length = PyArray_DIM(plain, 0), steps = ids.size() / rows.size();
    bytes_for(array, length * steps * leaves_[output].bytes());
    std::vector<size_t> places;
    for (size_t row : rows.span()) {
      require(row < length, "no such row");
      for (size_t step = 0; step < steps; ++step) places.push_back(row * steps + step);
    }
    return {std::move(array), std::move(places)};
  }

  nb::object gathered(nb::handle first_ids, nb::handle last_ids, std::span<const Target> targets) {
    const Array<int64_t> firsts(first_ids), lasts(last_ids);
    require(firsts.size() == lasts.size(), "first and last ids differ in number");
    std::vector<nb::object> arrays;
    arrays.reserve(leaves_.size());
    for (size_t i = 0; i < leaves_.size(); ++i) {
      arrays.push_back(!targets.empty() && targets[i].array.is_valid()
                           ? targets[i].array
                           : new_array(leaves_[i].type, firsts.shape(), leaves_[i].shape));
    }
    {
      const Locked locked(ring_.store);
      check_layout();
      ring_.store.require_held(firsts.span(), true);
      if (!first_ids.is(last_ids)) ring_.store.require_held(lasts.span(), true);
      for (size_t i = 0; i < arrays.size(); ++i) {
        outputs_[i].data = bytes_of(arrays[i]);
        outputs_[i].places =
            targets.empty() || targets[i].places.empty() ? nullptr : targets[i].places.data();
      }
      const std::span<const int64_t> from = firsts.span(), to = lasts.span();
      const size_t bytes = from.size() * row_bytes_;
      const auto copy =
          is_worth_two_threads(ring_.store.layout(), bytes) ? parallel_gather : gather;
      if (!from.empty()) {
        copying(bytes, ring_.store.lock, [&] { copy(ring_.store, outputs_, from, to); });
      }
    }
    return nesting_.build(arrays.data());
  }

  void check_layout() {
    if (checked_definition_ == ring_.definitions) return;
    for (size_t i = 0; i < outputs_.size(); ++i) {
      require(output_bytes(ring_.store.layout(), outputs_[i].quantity, outputs_[i].field) ==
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
    const size_t bytes = output_bytes(store.layout(), Quantity::Value, *field);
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

// The first ids, lengths, sums of rewards and terminations of the finished episodes that are held
// whole, in the order of their first steps.
nb::tuple summarize_episodes(Ring& ring) {
  const Locked locked(ring.store);
  const Store& store = ring.store;
  const auto count = static_cast<size_t>(store.whole_episodes());
  const auto firsts = Array<int64_t>::of({count}), lengths = Array<int64_t>::of({count});
  const auto sums = Array<double>::of({count});
  const auto terminated = Array<uint8_t>::of({count});
  std::vector<double*> sum_of(store.episodes().extent());  // by record
  const Store::Rows rows = store.rows();
  size_t row = 0;
  for (int64_t id = store.first_id(); id < store.next_id(); ++id) {
    const Head& head = rows.head(id);
    const Episode& episode = store.episodes()[head.episode];
    if (id == episode.oldest_id && episode.whole() && !episode.open() && row < count) {
      firsts.data()[row] = id;
      lengths.data()[row] = episode.length;
      terminated.data()[row] = is_terminated(episode.end);
      *(sum_of[head.episode] = sums.data() + row++) = 0;
    }
    if (double* sum = sum_of[head.episode]) *sum += head.reward;
  }
  return nb::make_tuple(firsts.object(), lengths.object(), sums.object(), terminated.object());
}

nb::object open_streams(Ring& ring) {
  const Locked locked(ring.store);
  return as_array(ring.store.open_streams());
}

// Copies one observation field of these episodes' tails to `out`, each to its place among the
// values there.
void read_tails(Ring& ring, size_t number, nb::handle record_indices, nb::handle out,
                nb::handle out_places) {
  const Array<int64_t> records(record_indices), places(out_places);
  const Locked locked(ring.store);
  require(number < ring.store.layout().obs_count, "no such observation field");
  require(records.size() == places.size(), "records and places differ in number");
  const Field& field = ring.store.layout().fields[number];
  const size_t bytes = PyArray_NBYTES(plain_array(writable(out).ptr()));
  std::byte* to = bytes_for(out, bytes);
  for (size_t i = 0; i < records.size() && field.bytes > 0; ++i) {
    const size_t record = records.data()[i], place = places.data()[i];
    require(record < ring.store.episodes().extent(), "no such record");
    require(place < bytes / field.bytes, "no such place");
    const std::byte* tail = ring.store.episodes().tail(static_cast<uint32_t>(record));
    copy_bytes(to + place * field.bytes, tail + field.tail_offset, field.bytes);
  }
}

// The arrays of Timesteps, in the order of its members.
nb::tuple timesteps(Timeline& timeline, nb::handle start_ids, size_t length, bool across_episodes) {
  const Array<int64_t> starts(start_ids);
  require(length > 0, "a row needs a timestep");
  const auto steps = Array<int64_t>::of({starts.size(), length});
  const Array<int64_t> previous(steps.shape());
  const Array<uint8_t> first(steps.shape()), last(steps.shape()), terminal(steps.shape()),
      known(steps.shape()), mask(steps.shape());
  Timesteps rows{steps.data(), previous.data(), first.data(), last.data(), terminal.data(),
                 known.data(), mask.data(),     {},           {}};
  {
    const Locked locked(timeline.store);
    timeline.store.require_held(starts.span());
    find_timesteps(timeline, starts.span(), length, across_episodes, rows);
  }
  const auto places = Array<int64_t>::of({rows.final_places.size()});
  const Array<int64_t> records(places.shape());
  std::ranges::copy(rows.final_places, places.data());
  std::ranges::copy(rows.final_records, records.data());
  return nb::make_tuple(steps.object(), previous.object(), first.object(), last.object(),
                        terminal.object(), known.object(), mask.object(), places.object(),
                        records.object());
}

template <auto Method, class... Args>
auto locked_call(Ring& ring, Args... args) {
  const Locked locked(ring.store);
  return (ring.store.*Method)(args...);
}

using H = nb::handle;

nb::object add(Ring& ring, H obs, H action, H reward, H next_obs, H terminated, H truncated,
               H extras, H stream) {
  const Given given{obs, action, reward, next_obs, terminated, truncated, extras, Py_None};
  return ring.add(given, stream).to_python();
}

nb::object add_vector(Ring& ring, H obs, H action, H reward, H next_obs, H terminated, H truncated,
                      H extras, H next_known, H streams) {
  const Given given{obs, action, reward, next_obs, terminated, truncated, extras, next_known};
  return ring.add_vector(given, streams, Py_None, true).to_python();
}

nb::object extend(Ring& ring, H obs, H action, H reward, H next_obs, H terminated, H truncated,
                  H extras, H next_known, H stream, bool limited) {
  const Given given{obs, action, reward, next_obs, terminated, truncated, extras, next_known};
  return ring.extend(given, stream, limited).to_python();
}

void replay(Ring& ring, H obs, H action, H reward, H next_obs, H terminated, H truncated, H extras,
            H next_known, H streams, H serials, H times) {
  const Given given{obs, action, reward, next_obs, terminated, truncated, extras, next_known};
  ring.replay(given, streams, serials, times);
}

void cut(Ring& ring, std::optional<int64_t> stream_code) {
  const Locked locked(ring.store);
  stream_code ? ring.store.cut(*stream_code) : ring.store.cut_all();
}

void bind_writes(nb::class_<Ring>& ring) {
  const auto any = nb::arg().none();
  ring.def("define", &Ring::define)
      .def("add", add, any, any, any, any, any, any, any, any)
      .def("add_vector", add_vector, any, any, any, any, any, any, any, any, any)
      .def("extend", extend, any, any, any, any, any, any, any, any, any, any)
      .def("replay", replay)
      .def("overwrite", overwrite, any, nb::arg(), nb::arg())
      .def("cut", cut, any)
      .def("clear", locked_call<&Store::clear>)
      .def("reset", locked_call<&Store::reset>)
      .def("skip_to", locked_call<&Store::skip_to, int64_t, int64_t>)
      .def("mute_warnings", [](Ring& self, bool muted) {
        const Locked locked(self.store);
        return std::exchange(self.store.warnings.muted, muted);
      });
}

void bind_lock(nb::class_<Ring>& ring) {
  const auto any = nb::arg().none();
  auto release = [](Ring& self, H, H, H) {
    require(self.store.lock.held_here(), "the lock is not held");
    self.store.lock.unlock();
  };
  ring.def("__enter__", [](Ring& self) { acquire(self.store.lock); })
      .def("__exit__", release, any, any, any)
      .def("after_fork",
           [](Ring& self) {
             if (!self.store.lock.held_here()) self.store.warnings.muted = false;
             self.store.lock.after_fork();
           })
      .def_prop_ro("held_here", [](Ring& self) { return self.store.lock.held_here(); })
      .def(
          "disown_if",
          [](Ring& self, nb::handle flag) {
            self.store.lock.disowned = reinterpret_cast<uint8_t*>(bytes_for(flag, 1));
          },
          nb::keep_alive<1, 2>());
}

template <auto Change>
void change_rate_limiter(Ring& ring) {
  const Locked locked(ring.store);
  (ring.store.rate_limiter.*Change)();
  ring.store.commit();
}

void bind_rate_limiter(nb::class_<Ring>& ring) {
  // Set before the ring is in use, or just after a fork, so without the lock.
  auto limit = [](Ring& self, double samples_per_step, int64_t min_size, double tolerance) {
    require(min_size >= 0, "min_size is negative");
    RateLimiter& limiter = self.store.rate_limiter;
    limiter = {samples_per_step, tolerance, min_size, limiter.state};
  };
  ring.def("limit", limit)
      .def("shut_down", change_rate_limiter<&RateLimiter::close>)
      .def("note_nothing_eligible", change_rate_limiter<&RateLimiter::note_nothing_eligible>)
      .def_prop_ro("closed", [](Ring& self) {
        const Locked locked(self.store);
        return self.store.rate_limiter.state.closed;
      });
}

}  // namespace

nb::class_<Ring> bind_store(nb::module_& module) {
  module.attr("ID_BITS") = kIdBits;
  module.attr("HEAD_BYTES") = sizeof(Head);
  module.attr("REFERENCE_BYTES") = sizeof(Reference);
  module.attr("LARGEST_UNCOMPRESSED") = kLargestRowField;
  module.attr("LOWEST_INT_STREAM") = kLowestIntStream;
  module.def("timesteps", timesteps);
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
  nb::enum_<Quantity>(module, "Quantity")
      .value("VALUE", Quantity::Value)
      .value("REWARD", Quantity::Reward)
      .value("TIME", Quantity::Time)
      .value("EPISODE", Quantity::Episode)
      .value("STREAM", Quantity::Stream)
      .value("EPISODE_START", Quantity::EpisodeStart)
      .value("EPISODE_LENGTH", Quantity::EpisodeLength)
      .value("EPISODE_LAST", Quantity::EpisodeLast)
      .value("RECORD", Quantity::Record)
      .value("NEXT_OBS", Quantity::NextObs)
      .value("NEXT_VALUE", Quantity::NextValue)
      .value("TERMINATED", Quantity::Terminated)
      .value("TRUNCATED", Quantity::Truncated)
      .value("NEXT_KNOWN", Quantity::NextKnown);

  nb::class_<Ring> ring(module, "Ring");
  ring.def(nb::init<int64_t, nb::dict, nb::callable>())
      .def_rw("sealed", &Ring::sealed)
      .def_prop_ro("first_id", locked_call<&Store::first_id>)
      .def_prop_ro("next_id", locked_call<&Store::next_id>)
      .def_prop_ro("size", locked_call<&Store::size>)
      .def_prop_ro("sole_writer_since", &Ring::sole_writer_since)
      .def_prop_ro("history", locked_call<&Store::history>)
      .def_prop_ro("next_serial", locked_call<&Store::next_serial>)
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
      .def("read_tails", read_tails)
      .def("open_streams", open_streams)
      .def("summarize_episodes", summarize_episodes)
      .def("episode_table", episode_table);
  bind_writes(ring);
  bind_lock(ring);
  bind_rate_limiter(ring);

  nb::class_<Gather>(module, "Gather")
      .def(nb::init<Ring&, nb::list, nb::handle>(), nb::keep_alive<1, 2>())
      .def("run", &Gather::run)
      .def("run_into", &Gather::run_into);
  return ring;
}

}  // namespace replaybank
