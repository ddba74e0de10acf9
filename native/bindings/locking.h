// Taking the store's lock, and letting other Python threads run during long waits and copies.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <cstddef>
#include <exception>

#include "store/store.h"

namespace replaybank {

void wait_for(Lock& lock);
void enter_shared(Lock& lock);

inline void acquire(Lock& lock) {
  require(
      !lock.disowned || !*lock.disowned,
      "a buffer with directory= cannot be used in a forked process if its parent can add to it, "
      "or has updated a compressed field; give it shared=True");
  if (!lock.try_lock()) wait_for(lock);
  if (lock.shared()) [[unlikely]]
    enter_shared(lock);
}

class Locked {
 public:
  explicit Locked(const Store& store) : lock_(store.lock) { acquire(lock_); }
  Locked(const Locked&) = delete;
  ~Locked() { lock_.unlock(); }

 private:
  Lock& lock_;
};

// Getting the GIL back can take milliseconds beside a busy thread, so short copies keep it.
constexpr size_t kBytesWorthReleasingGil = size_t{1} << 20;

// Takes the GIL back. This thread may hold the lock.
void resume(PyThreadState* state, Lock& lock);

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
  resume(state, held);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace replaybank
