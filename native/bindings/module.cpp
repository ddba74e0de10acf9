#define REPLAYBANK_IMPORTS_NUMPY
#include "bindings/ring.h"
#include "platform/lz4.h"

using namespace replaybank;

namespace {

void raise_replay_error(const char* type, const char* message) {
  PyErr_SetString(nb::module_::import_("replaybank._errors").attr(type).ptr(), message);
}

void translate(const std::exception_ptr& failure, void*) {
  try {
    std::rethrow_exception(failure);
  } catch (const InputError& error) {
    raise_replay_error("InputError", error.what());
  } catch (const UnknownIdError& error) {
    raise_replay_error("UnknownIdError", error.what());
  } catch (const OutOfMemoryError& error) {
    raise_replay_error("OutOfMemoryError", error.what());
  } catch (const FileAccessError& error) {
    raise_replay_error("FileAccessError", error.what());
  }
}

void set_python_handler(int number, nb::handle handler) {
  const nb::object set = nb::module_::import_("signal").attr("signal");
  replaybank::keeping_signal_action(number, [&] { set(number, handler); });
}

}  // namespace

NB_MODULE(_native, module) {
  if (_import_array() < 0) throw nb::python_error();
  nb::set_leak_warnings(false);  // buffers often live until the interpreter exits
  nb::register_exception_translator(translate);
  finish_copies_before_forks();
  module.def("set_python_handler", set_python_handler);
  module.attr("OWN_LZ4") = nb::make_tuple(reinterpret_cast<uintptr_t>(lz4_compress),
                                          reinterpret_cast<uintptr_t>(lz4_decompress));
  auto ring = bind_store(module);
  bind_sharing(ring);
  bind_shortcuts(module);
  bind_sampling(module, ring);
  bind_windows(module, ring);
  bind_batches(module);
  bind_pipelines(module, ring);
  bind_ahead(module);
  bind_mix(module);
  bind_rescaling(module);
  bind_frames(module);
}
