#include "bindings/locking.h"

#include <thread>

namespace replaybank {

std::atomic<int> copies_under_way = 0;

// A daemon thread that asks for the GIL while the interpreter exits is unwound, which would abort
// the process in the frames above. It is parked here instead.
void resume(PyThreadState* state, Lock& lock) {
  struct Parking {
    Lock& lock;
    bool resumed = false;
    ~Parking() {
      if (resumed) return;
      while (lock.held_here()) lock.unlock();
      for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } parking{lock};
  PyEval_RestoreThread(state);
  parking.resumed = true;
}

// Without the GIL, since the lock's holder may need it to go on.
void wait_for(Lock& lock) {
  if (lock.shared() && lock.spin()) return;
  for (;;) {
    PyThreadState* state = PyEval_SaveThread();
    const bool held = lock.wait();
    resume(state, lock);
    if (held) return;
    if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
  }
}

void enter_shared(Lock& lock) {
  if (lock.entered) return;
  try {
    lock.on_entry();
  } catch (...) {
    lock.unlock();
    throw;
  }
}

void finish_copies_before_forks() {
  auto wait = [] {
    while (copies_under_way > 0) std::this_thread::yield();
  };
  on_fork(wait, [] { copies_under_way = 0; });
}

}  // namespace replaybank
