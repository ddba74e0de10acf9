// Loops along episodes: windows, folds, returns and looking up steps by time.
#include <nanobind/stl/optional.h>

#include "bindings/ring.h"
#include "bytes.h"
#include "sampling/episode_index.h"
#include "sampling/timeline.h"
#include "store/returns.h"
#include "store/windows.h"

namespace replaybank {
namespace {

nb::object follow_steps(Ring& ring, nb::handle start_ids, size_t width) {
  const Array<int64_t> starts(start_ids);
  const auto ids = Array<int64_t>::of({starts.size(), width});
  const Locked locked(ring.store);
  ring.store.require_held(starts.span());
  follow(ring.store, {starts.span(), width, false}, ids.data());
  return ids.object();
}

nb::tuple windows_from(Ring& ring, nb::handle start_ids, size_t most, bool for_targets) {
  const Array<int64_t> starts(start_ids);
  const Walk walk{starts.span(), most, for_targets};
  const auto bounds = Array<int64_t>::of({starts.size() + 1});
  const Locked locked(ring.store);
  ring.store.require_held(walk.starts);
  find_bounds(ring.store, walk, bounds.span());
  const auto ids = Array<int64_t>::of({static_cast<size_t>(bounds.span().back())});
  const Array<float> rewards(ids.shape());
  const Array<uint8_t> stops(ids.shape());
  fill_windows(ring.store, walk, {bounds.span(), ids.data(), rewards.data(), stops.data()});
  return nb::make_tuple(bounds.object(), ids.object(), rewards.object(), stops.object());
}

template <class Fold>
nb::tuple folded(size_t rows, Fold fill) {
  const auto lasts = Array<int64_t>::of({rows});
  const Array<float> sums(lasts.shape()), discounts(lasts.shape());
  fill(Folded{lasts.data(), sums.data(), discounts.data()});
  return nb::make_tuple(lasts.object(), sums.object(), discounts.object());
}

nb::tuple fold_windows(nb::handle window_bounds, nb::handle step_ids, nb::handle step_rewards,
                       nb::handle step_stops, double gamma, size_t most) {
  const Array<int64_t> bounds(window_bounds), ids(step_ids);
  const Array<float> rewards(step_rewards);
  const Array<uint8_t> stops(step_stops);
  const Windows windows{bounds.span(), ids.data(), rewards.data(), stops.data()};
  require(rewards.size() == ids.size() && stops.size() == ids.size() && bounds.size() > 0 &&
              windows.bounds.front() == 0 && std::ranges::is_sorted(windows.bounds) &&
              windows.bounds.back() == std::ssize(ids.span()),
          "the windows' arrays do not match");
  return folded(bounds.size() - 1, [&](const Folded& out) { fold(windows, gamma, most, out); });
}

nb::tuple fold_stored(Ring& ring, nb::handle start_ids, double gamma, size_t most) {
  const Array<int64_t> starts(start_ids);
  return folded(starts.size(), [&](const Folded& out) {
    const Locked locked(ring.store);
    ring.store.require_held(starts.span());
    fold(ring.store, {starts.span(), most, true}, gamma, out);
  });
}

// Makes a view's rows straight from the store, in one call: it walks from each drawn step, and has
// each part gather its fields along the way.
class Walker {
 public:
  // A part is (fetch, width). fetch(firsts, lasts) gives a dict, and is called with each row's
  // first `width` steps, or if that is 0 with its two ends. With `gamma` the windows are those of
  // targets, and the rows get their reward and discount. `mask` and `steps` name further fields, or
  // are None.
  Walker(Ring& ring, size_t length, std::optional<double> gamma, nb::list parts, nb::object mask,
         nb::object steps)
      : store_(ring.store), length_(length), gamma_(gamma), mask_(mask), steps_(steps) {
    lists_steps_ = !gamma || !mask.is_none() || !steps.is_none();
    for (nb::handle part : parts) {
      const size_t width = parts_.emplace_back(part[0], nb::cast<size_t>(part[1])).second;
      require(width <= length && (width ? lists_steps_ : gamma.has_value()), "no such steps");
    }
    require(length > 0 && !parts_.empty(), "a row needs steps and fields");
  }

  nb::object rows(nb::handle start_ids, nb::handle /* random */) const {
    const Array<int64_t> starts(start_ids);
    const size_t count = starts.size();
    std::optional<Array<int64_t>> steps;
    if (lists_steps_) steps = Array<int64_t>::of({count, length_});
    const Locked locked(store_);
    store_.require_held(starts.span());
    const Walk walk{starts.span(), length_, gamma_.has_value()};
    nb::object ends, fields;
    if (gamma_) {
      ends = folded(count, [&](const Folded& out) {
        steps ? fold(store_, walk, *gamma_, out, steps->data()) : fold(store_, walk, *gamma_, out);
      });
    } else {
      follow(store_, walk, steps->data());
    }
    for (const auto& [fetch, width] : parts_) {
      const nb::object firsts = width ? leading(*steps, width) : starts.object();
      const nb::object part = fetch(firsts, width ? firsts : nb::object(ends[0]));
      require(PyDict_CheckExact(part.ptr()), "a part must give a dict");
      if (!fields.is_valid()) fields = part;
      if (PyDict_Update(fields.ptr(), part.ptr()) != 0) throw nb::python_error();
    }
    if (gamma_) fields[reward_] = ends[1], fields[discount_] = ends[2];
    if (!mask_.is_none()) {
      const Array<uint8_t> mask(steps->shape());
      std::ranges::transform(steps->span(), mask.data(), [](uint64_t id) { return ~id >> 63; });
      fields[mask_] = mask.object();
    }
    if (!steps_.is_none()) fields[steps_] = steps->object();
    return fields;
  }

 private:
  nb::object leading(const Array<int64_t>& steps, size_t width) const {
    if (width == length_) return steps.object();
    const size_t count = steps.size() / length_;
    const auto found = Array<int64_t>::of({count, width});
    const int64_t* from = steps.data();
    for (int64_t *to = found.data(), *end = to + count * width; to < end; from += length_) {
      for (size_t i = 0; i < width; ++i) *to++ = from[i];
    }
    return found.object();
  }

  Store& store_;
  size_t length_;
  std::optional<double> gamma_;
  bool lists_steps_;
  std::vector<std::pair<nb::object, size_t>> parts_;
  nb::object mask_, steps_;
  nb::object reward_ = nb::steal(PyUnicode_InternFromString("reward"));
  nb::object discount_ = nb::steal(PyUnicode_InternFromString("discount"));
};

nb::object episode_starts(EpisodeIndex& self, nb::handle episode_positions) {
  const Array<int64_t> positions(episode_positions), found(positions.shape());
  const Locked locked(self.store);
  self.starts(positions.span(), found.data());
  return found.object();
}

// Without `lambda` it gives returns, and otherwise advantages. Arrays may be None as in Scan.
nb::object scan(Ring& ring, int64_t first_id, size_t count, double gamma, nb::handle rewards,
                nb::handle values, nb::handle next_values, std::optional<double> lambda,
                bool chained, nb::handle included) {
  auto aligned = [&](nb::handle array) -> const float* {
    if (array.is_none()) return nullptr;
    require(Array<float>(array).size() == count, "an array is not aligned with the steps");
    return Array<float>(array).data();
  };
  const auto out = Array<float>::of({count});
  const Scan scan{
      first_id,
      out.span(),
      gamma,
      aligned(rewards),
      aligned(values),
      aligned(next_values),
      included.is_none() ? nullptr : reinterpret_cast<uint8_t*>(bytes_for(included, count))};
  require(!scan.values == !scan.next_values && (scan.values || !lambda), "values are missing");
  if (count == 0) return out.object();
  const Locked locked(ring.store);
  ring.store.require_held({&first_id, 1});
  require(count <= static_cast<size_t>(ring.store.next_id() - first_id), "too many steps");
  lambda ? scan_advantages(ring.store, scan, *lambda, chained) : scan_returns(ring.store, scan);
  return out.object();
}

nb::object same_rows(nb::handle left, nb::handle right) {
  const size_t bytes = Leaf(left).bytes(), rows = nb::len(left);
  const std::byte *a = bytes_for(left, rows * bytes), *b = bytes_for(right, rows * bytes);
  const auto same = Array<uint8_t>::of({rows});
  uint8_t* out = same.data();
  std::fill_n(out, rows, true);
  for (size_t at = 0; a != b && at < rows; ++at)
    out[at] = same_bytes(a + at * bytes, b + at * bytes, bytes);
  return same.object();
}

nb::object preceding(Timeline& self, nb::handle step_ids, size_t width) {
  const Array<int64_t> ids(step_ids);
  const auto found = Array<int64_t>::of({ids.size(), width});
  const Locked locked(self.store);
  self.store.require_held(ids.span());
  self.preceding(ids.span(), width, found.data());
  return found.object();
}

nb::object goals(Timeline& self, nb::handle step_ids, Strategy strategy, Random& random) {
  const Array<int64_t> ids(step_ids), found(ids.shape());
  const Locked locked(self.store);
  self.store.require_held(ids.span());
  self.goals(ids.span(), strategy, random, found.data());
  return found.object();
}

}  // namespace

void bind_windows(nb::module_& module, nb::class_<Ring>& ring) {
  const auto any = nb::arg().none();
  module.def("fold", fold_windows).def("same_rows", same_rows);
  ring.def("follow", follow_steps)
      .def("windows", windows_from)
      .def("fold", fold_stored)
      .def(
          "walker",
          [](Ring& self, size_t length, std::optional<double> gamma, nb::list parts,
             nb::object mask,
             nb::object steps) { return new Walker(self, length, gamma, parts, mask, steps); },
          nb::arg(), any, nb::arg(), any, any, nb::keep_alive<0, 1>())
      .def("scan", scan, any, any, any, any, any, any, any, any, any)
      .def("timeline", [](Ring& self) { return new Timeline(self.store); }, nb::keep_alive<0, 1>());
  nb::class_<Walker>(module, "Walker").def("rows", &Walker::rows);
  nb::class_<EpisodeIndex>(module, "EpisodeIndex")
      .def(
          "__init__", [](EpisodeIndex* self, Ring& of) { new (self) EpisodeIndex(of.store); },
          nb::keep_alive<1, 2>())
      .def("starts", episode_starts);
  nb::enum_<Strategy>(module, "Strategy")
      .value("FUTURE", Strategy::Future)
      .value("FINAL", Strategy::Final)
      .value("EPISODE", Strategy::Episode);
  nb::class_<Timeline>(module, "Timeline").def("preceding", preceding).def("goals", goals);
}

}  // namespace replaybank
