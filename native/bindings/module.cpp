#define REPLAYBANK_IMPORTS_NUMPY
#include "bindings/gil.h"
#include "bindings/ring.h"

namespace nb = nanobind;

namespace {

void raise_replay_error(const char* type, const char* message) {
  PyErr_SetString(nb::module_::import_("replaybank._errors").attr(type).ptr(), message);
}

void translate(const std::exception_ptr& failure, void*) {
  try {
    std::rethrow_exception(failure);
  } catch (const replaybank::InputError& error) {
    raise_replay_error("InputError", error.what());
  } catch (const replaybank::UnknownIdError& error) {
    raise_replay_error("UnknownIdError", error.what());
  } catch (const replaybank::OutOfMemoryError& error) {
    raise_replay_error("OutOfMemoryError", error.what());
  } catch (const replaybank::FileAccessError& error) {
    raise_replay_error("FileAccessError", error.what());
  }
}

}  // namespace

NB_MODULE(_native, module) {
  if (_import_array() < 0) throw nb::python_error();
  nb::set_leak_warnings(false);  // buffers often live until the interpreter exits
  nb::register_exception_translator(translate);
  replaybank::finish_copies_before_forks();
  auto ring = replaybank::bind_store(module);
  replaybank::bind_shortcuts(module);
  replaybank::bind_sampling(module, ring);
  replaybank::bind_windows(module, ring);
  replaybank::bind_checkpoints(ring);
  replaybank::bind_interleave(module);
  replaybank::bind_mixed_ids(module);
}
