#include "bindings/gil.h"

#include <pthread.h>
#include <unistd.h>

#include <thread>

namespace replaybank {

std::atomic<int> copies_under_way = 0;

// A daemon thread that asks for the GIL while the interpreter exits is unwound, which would abort
// the process in the frames above. It is parked here instead.
void resume(PyThreadState* state, Lock* held) {
  struct Parking {
    Lock* held;
    bool resumed = false;
    ~Parking() {
      if (resumed) return;
      while (held && held->held_here()) held->unlock();
      for (;;) pause();
    }
  } parking{held};
  PyEval_RestoreThread(state);
  parking.resumed = true;
}

void finish_copies_before_forks() {
  auto wait = [] {
    while (copies_under_way > 0) std::this_thread::yield();
  };
  pthread_atfork(wait, nullptr, [] { copies_under_way = 0; });
}

}  // namespace replaybank
