// Buffer.ahead: a later step of the same episode, at a cost that does not grow with the gap.
#include "bindings/ring.h"
#include "sampling/timeline.h"

namespace replaybank {
namespace {

nb::object ahead(Timeline& timeline, nb::handle step_ids, nb::handle step_gaps) {
  const Array<int64_t> ids(step_ids), gaps(step_gaps), found(ids.shape());
  require(gaps.size() == ids.size(), "each id needs one gap");
  const Locked locked(timeline.store);
  timeline.store.require_held(ids.span(), true);
  timeline.ahead(ids.span(), gaps.data(), found.data());
  return found.object();
}

}  // namespace

void bind_ahead(nb::module_& module) { module.def("ahead", ahead); }

}  // namespace replaybank
