// Mutexes, processes and files, as the operating system provides them.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <mutex>
#ifdef __linux__
#include <pthread.h>
#endif

namespace replaybank {

#ifdef __linux__

class Mutex {
 public:
  // Sets up one in shared memory. When its holder dies, it passes to the next process that asks.
  void make_shared();

  bool try_lock() { return taken(pthread_mutex_trylock(&mutex_)); }
  // Gives up after a twentieth of a second.
  bool wait();
  void unlock() { pthread_mutex_unlock(&mutex_); }

 private:
  bool taken(int result) { return result == 0 || inherit(result); }
  bool inherit(int result);

  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
};

#else  // nothing is shared: Python refuses shared=True

class Mutex : public std::timed_mutex {
 public:
  void make_shared() {}
  bool wait() { return try_lock_for(std::chrono::milliseconds(50)); }
};

#endif

unsigned usable_processors();
// Has every later fork call `before` in the parent, and `in_child` in the child.
void on_fork(void (*before)(), void (*in_child)());

// For shared stores, so only on Linux. The last three set errno if they fail, and memory_file
// returns a new file that lives in memory, or -1.
bool has_exited(int pid);
int memory_file(const char* name);
bool read_at(int file, std::byte* to, size_t count, size_t offset);
bool write_at(int file, const std::byte* from, size_t count, size_t offset);

// Calls `change`, and then gives the signal back the action that it had before.
void keeping_signal_action(int signal, const std::function<void()>& change);

}  // namespace replaybank
