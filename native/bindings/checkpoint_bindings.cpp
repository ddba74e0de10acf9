// What saving and restoring need beyond ordinary reads and writes.
#include "bindings/ring.h"
#include "bytes.h"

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

}  // namespace

void bind_checkpoints(nb::class_<Ring>& type) {
  using H = nb::handle;
  type.def("read_tails", read_tails);
  type.def("replay", [](Ring& ring, H obs, H action, H reward, H next_obs, H terminated,
                        H truncated, H extras, H next_known, H streams, H serials, H times) {
    ring.replay({obs, action, reward, next_obs, terminated, truncated, extras, next_known}, streams,
                serials, times);
  });
  type.def("reset", [](Ring& ring) {
    const Locked locked(ring.store);
    ring.store.reset();
  });
  type.def("skip_to", [](Ring& ring, int64_t first_id, int64_t next_serial) {
    const Locked locked(ring.store);
    ring.store.skip_to(first_id, next_serial);
  });
}

}  // namespace replaybank
