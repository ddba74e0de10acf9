// Loops along episodes: windows, folds, returns and looking up steps by time.
#include <nanobind/stl/optional.h>

#include <memory>

#include "bindings/ring.h"
#include "bytes.h"
#include "sampling/timeline.h"
#include "store/returns.h"
#include "store/windows.h"

namespace replaybank {
namespace {

nb::tuple follow_steps(Ring& ring, nb::handle start_ids, size_t width, bool for_targets) {
  const Array<int64_t> starts(start_ids);
  const auto ids = Array<int64_t>::of({starts.size(), width});
  const Array<float> rewards(ids.shape());
  const Array<uint8_t> stops(ids.shape());
  {
    const Locked locked(ring.store);
    ring.store.require_held(starts.span());
    follow(ring.store, starts.data(), for_targets,
           {starts.size(), width, ids.data(), rewards.data(), stops.data()});
  }
  return nb::make_tuple(ids.object(), rewards.object(), stops.object());
}

nb::tuple fold_windows(nb::handle step_ids, nb::handle step_rewards, nb::handle step_stops,
                       double gamma, size_t most) {
  const Array<int64_t> ids(step_ids);
  const Array<float> rewards(step_rewards);
  const Array<uint8_t> stops(step_stops);
  require(ids.shape().size() == 2 && rewards.size() == ids.size() && stops.size() == ids.size(),
          "windows must be two-dimensional and alike");
  const auto rows = static_cast<size_t>(ids.shape()[0]),
             width = static_cast<size_t>(ids.shape()[1]);
  const auto lasts = Array<int64_t>::of({rows});
  const Array<float> sums(lasts.shape()), discounts(lasts.shape());
  fold({rows, width, ids.data(), rewards.data(), stops.data()}, gamma, most, lasts.data(),
       sums.data(), discounts.data());
  return nb::make_tuple(lasts.object(), sums.object(), discounts.object());
}

// follow and fold in one call, on the stored rewards, with no arrays made in between.
nb::tuple fold_stored(Ring& ring, nb::handle start_ids, size_t width, double gamma) {
  const Array<int64_t> starts(start_ids), lasts(starts.shape());
  const Array<float> sums(starts.shape()), discounts(starts.shape());
  const size_t rows = starts.size();
  require(width <= INT32_MAX && rows <= INT32_MAX, "the windows are too large");
  const auto ids = std::make_unique_for_overwrite<int64_t[]>(rows * width);
  const auto rewards = std::make_unique_for_overwrite<float[]>(rows * width);
  const auto stops = std::make_unique_for_overwrite<uint8_t[]>(rows * width);
  const Windows windows{rows, width, ids.get(), rewards.get(), stops.get()};
  {
    const Locked locked(ring.store);
    ring.store.require_held(starts.span());
    follow(ring.store, starts.data(), true, windows);
  }
  fold(windows, gamma, width, lasts.data(), sums.data(), discounts.data());
  return nb::make_tuple(lasts.object(), sums.object(), discounts.object());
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
      .def("fold", fold_stored)
      .def("scan", scan, any, any, any, any, any, any, any, any, any)
      .def("timeline", [](Ring& self) { return new Timeline(self.store); }, nb::keep_alive<0, 1>());
  nb::enum_<Strategy>(module, "Strategy")
      .value("FUTURE", Strategy::Future)
      .value("FINAL", Strategy::Final)
      .value("EPISODE", Strategy::Episode);
  nb::class_<Timeline>(module, "Timeline").def("preceding", preceding).def("goals", goals);
}

}  // namespace replaybank
