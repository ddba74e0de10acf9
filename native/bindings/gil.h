// Letting other Python threads run during long waits and copies.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <cstddef>
#include <exception>

#include "store/lock.h"

namespace replaybank {

// Getting the GIL back can take milliseconds beside a busy thread, so short copies keep it.
constexpr size_t kBytesWorthReleasingGil = size_t{1} << 20;

// Takes the GIL back. `held` is a lock that this thread holds, or null.
void resume(PyThreadState* state, Lock* held);

// Makes fork wait for the copies under way, so that a child never inherits half of one.
void finish_copies_before_forks();
extern std::atomic<int> copies_under_way;

// Runs `copy`, which touches no Python object, with `held` locked.
template <class Copy>
void copying(size_t bytes, Lock& held, Copy copy) {
  if (bytes < kBytesWorthReleasingGil) [[likely]]
    return copy();
  std::exception_ptr failure;
  ++copies_under_way;
  PyThreadState* state = PyEval_SaveThread();
  try {
    copy();
  } catch (...) {
    failure = std::current_exception();
  }
  --copies_under_way;
  resume(state, &held);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace replaybank
