// Mutexes, processes and files, as the operating system provides them.
#pragma once

#include <pthread.h>
#include <functional>

#include <cstddef>

namespace replaybank {

class Mutex {
 public:
  // Sets up one in shared memory. When its holder dies, it passes to the next process that asks.
  void make_shared();

  bool try_lock() { return taken(pthread_mutex_trylock(&mutex_)); }
  // Gives up after a twentieth of a second, where the system can.
  bool wait();
  void unlock() { pthread_mutex_unlock(&mutex_); }

 private:
  bool taken(int result) { return result == 0 || inherit(result); }
  bool inherit(int result);

  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
};

unsigned usable_processors();
bool has_exited(int pid);
// Has every later fork call `before` in the parent, and `in_child` in the child.
void on_fork(void (*before)(), void (*in_child)());

// These set errno if they fail. The first returns a new file that lives in memory, or -1.
int memory_file(const char* name);
bool read_at(int file, std::byte* to, size_t count, size_t offset);
bool write_at(int file, const std::byte* from, size_t count, size_t offset);

// Calls `change`, and then gives the signal back the action that it had before.
void keeping_signal_action(int signal, const std::function<void()>& change);

}  // namespace replaybank
