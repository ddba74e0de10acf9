// The store's lock. It is recursive, so Python can hold it across several native calls. Between
// processes it passes on when its holder dies.
#pragma once

#include <pthread.h>

#include <atomic>
#include <functional>
#include <thread>

namespace replaybank {

void make_robust_and_shared(pthread_mutex_t* mutex);

class Lock {
 public:
  Lock() = default;
  Lock(const Lock&) = delete;

  // Uses a mutex in shared memory from now on. Precondition: the lock is not held.
  void share(pthread_mutex_t* mutex) { mutex_ = mutex; }
  bool shared() const { return mutex_ != &own_mutex_; }

  bool held_here() const {
    return owner_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }
  bool held_once() const { return depth_ == 1; }

  bool try_lock() { return held_here() ? ++depth_ : entered(pthread_mutex_trylock(mutex_)); }
  // Tries for about as long as another process holds it to draw a batch.
  bool spin();
  // Gives up after a twentieth of a second, where the system can. Precondition: !held_here().
  bool wait();

  // Precondition: held_here().
  void unlock() {
    if (--depth_ > 0) return;
    owner_.store({}, std::memory_order_relaxed);
    pthread_mutex_unlock(mutex_);
  }

  // In a forked child, where the thread that held it does not exist.
  void after_fork();

  // For a shared lock: brings this process up to date, each time that it comes to hold the lock.
  std::function<void()> on_entry;

 private:
  bool entered(int result) {
    if (result != 0 && !inherit(result)) return false;
    owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    depth_ = 1;
    return true;
  }
  bool inherit(int result);

  pthread_mutex_t own_mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_t* mutex_ = &own_mutex_;
  std::atomic<std::thread::id> owner_{};
  int depth_ = 0;
};

}  // namespace replaybank
