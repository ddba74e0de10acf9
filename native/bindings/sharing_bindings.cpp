// Sharing a store between processes.
#include <nanobind/stl/array.h>

#include "bindings/ring.h"

namespace replaybank {
namespace {

// While `follow` defines the fields the store looks empty, so no signal handler may see it then:
// `without_signals` calls the function that it is given, and defers them meanwhile.
void share(Ring& ring, int control, int log, Files files, bool create, nb::callable follow,
           nb::callable without_signals) {
  Store& store = ring.store;
  require(!store.sharing && !store.lock.held_here() && ring.definitions == 0,
          "only a new ring can be shared");
  store.sharing = std::make_unique<Sharing>(store, control, log, files, create);
  store.lock.on_entry = [&store, follow, without_signals] {
    if ((store.lock.entered = store.sharing->catch_up({}))) return;
    without_signals(nb::cpp_function([&store, follow] {
      require(store.lock.held_here(), "the lock is not held");
      store.lock.entered = true;
      store.sharing->catch_up([&] { follow(); });
    }));
  };
}

template <auto Method>
auto sharing_call(Ring& ring) {
  require(ring.store.sharing != nullptr, "the ring is not shared");
  const Locked locked(ring.store);
  return (*ring.store.sharing.*Method)();
}

// Only a shared ring can outlive the process that refills it.
void set_refilling(Ring& ring, bool refilling) {
  const Locked locked(ring.store);
  if (ring.store.sharing) ring.store.sharing->set_refilling(refilling);
}

// Not every build of Python has os.memfd_create.
int new_memory_file(const char* name) {
  if (const int file = memory_file(name); file >= 0) return file;
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

}  // namespace

void bind_sharing(nb::class_<Ring>& ring) {
  ring.def("share", share)
      .def("set_writer", [](Ring& self, int64_t writer) { self.store.writer = writer; })
      .def("set_refilling", set_refilling)
      .def("draft", sharing_call<&Sharing::draft>)
      .def("publish", sharing_call<&Sharing::publish>)
      .def("count_update", sharing_call<&Sharing::count_update>)
      .def_prop_ro("edition", sharing_call<&Sharing::edition>)
      .def_prop_ro("updates", sharing_call<&Sharing::updates>)
      .def_static("memory_file", new_memory_file);
}

}  // namespace replaybank
