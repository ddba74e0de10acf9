// What a store needs to outlive a fork, to be shared between processes, and to be paced.
#include <nanobind/stl/array.h>
#include <unistd.h>

#ifdef __linux__
#include <linux/memfd.h>
#include <sys/syscall.h>
#endif

#include "bindings/ring.h"

namespace replaybank {
namespace {

void share(Ring& ring, int control, int log, Files files, bool create, nb::callable follow) {
  Store& store = ring.store;
  require(!store.lock.shared() && !store.lock.held_here() && ring.definitions == 0,
          "only a new ring can be shared");
  store.share(control, log, files, create);
  store.lock.on_entry = [&store, follow = std::function<void()>([follow] { follow(); })] {
    store.catch_up(follow);
  };
}

// Not every build of Python has os.memfd_create.
int memory_file([[maybe_unused]] const char* name) {
#ifdef __linux__
  const auto file = static_cast<int>(syscall(SYS_memfd_create, name, MFD_CLOEXEC));
  if (file >= 0) return file;
#else
  errno = ENOSYS;
#endif
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

template <class Change>
auto pace_change(Change change) {
  return [change](Ring& ring) {
    const Locked locked(ring.store);
    change(ring.store.pace);
    ring.store.commit();
  };
}

}  // namespace

void bind_sharing(nb::class_<Ring>& ring) {
  ring.def("after_fork", [](Ring& self) { self.store.lock.after_fork(); })
      .def("disown", [](Ring& self) { self.store.disowned = true; })
      .def("share", share)
      .def("set_writer", [](Ring& self, int64_t writer) { self.store.writer = writer; })
      .def("set_refilling",
           [](Ring& self, bool refilling) {
             const Locked locked(self.store);
             self.store.set_refilling(refilling);
           })
      .def("draft", locked_call<&Store::draft>)
      .def("publish", locked_call<&Store::publish>)
      .def("count_update", locked_call<&Store::count_update>)
      .def_prop_ro("edition", locked_call<&Store::edition>)
      .def_prop_ro("updates", locked_call<&Store::updates>)
      .def_static("memory_file", memory_file);
}

void bind_pace(nb::class_<Ring>& ring) {
  // Set before the ring is in use, or just after a fork, so without the lock.
  ring.def("limit",
           [](Ring& self, double samples_per_step, int64_t min_size, double tolerance) {
             self.store.pace = {samples_per_step, tolerance, min_size, self.store.pace.state};
           })
      .def("shut_down", pace_change([](Pace& pace) { pace.state.closed = true; }))
      .def("note_nothing_eligible", pace_change([](Pace& pace) { pace.note_nothing_eligible(); }))
      .def_prop_ro("closed", [](Ring& self) {
        const Locked locked(self.store);
        return self.store.pace.state.closed;
      });
}

}  // namespace replaybank
