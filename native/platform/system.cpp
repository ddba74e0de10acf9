#include "platform/system.h"

#ifndef _WIN32
#include <pthread.h>
#include <signal.h>
#include <unistd.h>
#endif
#ifdef __linux__
#include <linux/memfd.h>
#include <sched.h>
#include <sys/syscall.h>
#endif

#include <cerrno>
#include <ctime>
#include <exception>
#include <fstream>
#include <string>
#include <thread>

namespace replaybank {

#ifdef __linux__

void Mutex::make_shared() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&mutex_, &attributes);
  pthread_mutexattr_destroy(&attributes);
}

// The limit also covers a wake-up that went to a waiter just as it was killed.
bool Mutex::wait() {
  constexpr long kWaitNanoseconds = 50'000'000, kSecond = 1'000'000'000;
  timespec until;
  clock_gettime(CLOCK_REALTIME, &until);
  until.tv_nsec += kWaitNanoseconds;
  until.tv_sec += until.tv_nsec / kSecond;
  until.tv_nsec %= kSecond;
  return taken(pthread_mutex_timedlock(&mutex_, &until));
}

// What the dead holder left half done is the journal's to undo.
bool Mutex::inherit(int result) {
  return result == EOWNERDEAD && pthread_mutex_consistent(&mutex_) == 0;
}

unsigned usable_processors() {
  if (cpu_set_t set; sched_getaffinity(0, sizeof set, &set) == 0) return CPU_COUNT(&set);
  return std::thread::hardware_concurrency();
}

int memory_file(const char* name) { return syscall(SYS_memfd_create, name, MFD_CLOEXEC); }

// A process that its parent has yet to join is a zombie: Z follows its name.
bool has_exited(int pid) {
  if (kill(pid, 0) != 0) return errno == ESRCH;
  std::string status;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), status);
  const size_t name_end = status.rfind(')');
  return name_end != std::string::npos && status.compare(name_end, 3, ") Z") == 0;
}

static bool transfer_all(auto transfer, int file, auto* bytes, size_t count, size_t offset) {
  for (size_t done = 0; done < count;) {
    const ssize_t moved = transfer(file, bytes + done, count - done, offset + done);
    if (moved == 0 || (moved < 0 && errno != EINTR)) return false;
    if (moved > 0) done += moved;
  }
  return true;
}

bool read_at(int file, std::byte* to, size_t count, size_t offset) {
  return transfer_all(pread, file, to, count, offset);
}

bool write_at(int file, const std::byte* from, size_t count, size_t offset) {
  return transfer_all(pwrite, file, from, count, offset);
}

#else

unsigned usable_processors() { return std::thread::hardware_concurrency(); }
bool has_exited(int) { return false; }
int memory_file(const char*) { return errno = ENOSYS, -1; }
bool read_at(int, std::byte*, size_t, size_t) { return errno = ENOSYS, false; }
bool write_at(int, const std::byte*, size_t, size_t) { return errno = ENOSYS, false; }

#endif

#ifdef _WIN32  // which has no fork, and nothing to a signal's action but its handler

void on_fork(void (*)(), void (*)()) {}
void keeping_signal_action(int, const std::function<void()>& change) { change(); }

#else

void on_fork(void (*before)(), void (*in_child)()) { pthread_atfork(before, nullptr, in_child); }

void keeping_signal_action(int signal, const std::function<void()>& change) {
  struct sigaction action{};
  const bool known = sigaction(signal, nullptr, &action) == 0;
  std::exception_ptr failure;
  try {
    change();
  } catch (...) {
    failure = std::current_exception();
  }
  if (known) sigaction(signal, &action, nullptr);
  if (failure) std::rethrow_exception(failure);
}

#endif

}  // namespace replaybank
