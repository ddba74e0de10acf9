#include "store/lock.h"

#include <cerrno>
#include <chrono>
#include <ctime>

namespace replaybank {
namespace {

constexpr auto kLongestSpin = std::chrono::microseconds(60);
constexpr long kWaitNanoseconds = 50'000'000, kSecond = 1'000'000'000;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

bool Lock::spin() {
  const auto until = std::chrono::steady_clock::now() + kLongestSpin;
  do {
    for (int i = 0; i < 4; ++i) relax();
    if (try_lock()) return true;
  } while (std::chrono::steady_clock::now() < until);
  return false;
}

void Lock::after_fork() {
  if (held_here() && !shared()) return;
  own_mutex_ = PTHREAD_MUTEX_INITIALIZER;
  owner_.store({}, std::memory_order_relaxed);
  depth_ = 0;
}

#ifdef __linux__

void make_robust_and_shared(pthread_mutex_t* mutex) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(mutex, &attributes);
  pthread_mutexattr_destroy(&attributes);
}

// The limit also covers a wake-up that went to a waiter just as it was killed.
bool Lock::wait() {
  timespec until;
  clock_gettime(CLOCK_REALTIME, &until);
  until.tv_nsec += kWaitNanoseconds;
  until.tv_sec += until.tv_nsec / kSecond;
  until.tv_nsec %= kSecond;
  return entered(pthread_mutex_timedlock(mutex_, &until));
}

// What the dead holder left half done is the journal's to undo.
bool Lock::inherit(int result) {
  return result == EOWNERDEAD && pthread_mutex_consistent(mutex_) == 0;
}

#else  // no lock is shared: Python refuses shared=True

void make_robust_and_shared(pthread_mutex_t*) {}
bool Lock::wait() { return entered(pthread_mutex_lock(mutex_)); }
bool Lock::inherit(int) { return false; }

#endif

}  // namespace replaybank
