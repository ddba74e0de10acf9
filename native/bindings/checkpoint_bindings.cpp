// What saving and restoring need beyond ordinary reads and writes.
#include "bindings/ring.h"
#include "bytes.h"
#include "sampling/selection.h"

namespace replaybank {
namespace {

// One observation field of these open episodes' tails, into the rows of `out`.
void read_tails(Ring& ring, size_t number, nb::handle record_indices, nb::handle out) {
  const Array<int64_t> records(record_indices);
  const Locked locked(ring.store);
  require(number < ring.store.layout().obs_count, "no such observation field");
  const Field& field = ring.store.layout().fields[number];
  std::byte* to = bytes_for(out, field.bytes * records.size());
  for (int64_t record : records.span()) {
    require(record >= 0 && record < ring.store.episodes().extent(), "no such record");
    const std::byte* tail = ring.store.episodes().tail(static_cast<uint32_t>(record));
    copy_bytes(std::exchange(to, to + field.bytes), tail + field.tail_offset, field.bytes);
  }
}

nb::object masses(Selection& self, nb::handle step_ids) {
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

void set_masses(Selection& self, nb::handle step_ids, nb::handle step_masses) {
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

}  // namespace

void bind_checkpoints(nb::module_& module) {
  using H = nb::handle;
  module.def("read_tails", read_tails).def("masses", masses).def("set_masses", set_masses);
  module.def("replay", [](Ring& ring, H obs, H action, H reward, H next_obs, H terminated,
                          H truncated, H extras, H next_known, H streams, H serials, H times) {
    ring.replay({obs, action, reward, next_obs, terminated, truncated, extras, next_known}, streams,
                serials, times);
  });
  module.def("reset", [](Ring& ring) {
    const Locked locked(ring.store);
    ring.store.reset();
  });
  module.def("skip_to", [](Ring& ring, int64_t first_id, int64_t next_serial) {
    const Locked locked(ring.store);
    ring.store.skip_to(first_id, next_serial);
  });
}

}  // namespace replaybank
