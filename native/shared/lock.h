// The store's lock. It is recursive, so Python can hold it across several native calls. Between
// processes it passes on when its holder dies.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

#include "platform/compiler.h"
#include "platform/system.h"

namespace replaybank {

class Lock {
 public:
  // Uses a mutex in shared memory from now on. Precondition: the lock is not held.
  void share(Mutex& mutex) { mutex_ = &mutex; }
  bool shared() const { return mutex_ != &local_mutex_; }

  std::thread::id owner() const { return owner_.load(std::memory_order_relaxed); }
  bool held_here() const {
    return owner() != std::thread::id{} && owner() == std::this_thread::get_id();
  }

  bool try_lock() { return held_here() ? ++depth_ : mutex_->try_lock() && enter(); }
  // Gives up when Mutex::wait does. Precondition: !held_here().
  bool wait() { return mutex_->wait() && enter(); }

  // Tries for about as long as another process holds it to draw a batch.
  bool spin() {
    const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(60);
    do {
      for (int i = 0; i < 4; ++i) spin_pause();
      if (try_lock()) return true;
    } while (std::chrono::steady_clock::now() < until);
    return false;
  }

  // Precondition: held_here().
  void unlock() {
    if (--depth_ > 0) return;
    owner_.store({}, std::memory_order_relaxed);
    mutex_->unlock();
  }

  // In a forked child, where the thread that held it does not exist.
  void after_fork() {
    if (held_here() && !shared()) return;
    std::construct_at(&local_mutex_);
    owner_.store({}, std::memory_order_relaxed);
    depth_ = 0;
  }

  // In a forked child: a byte that is set if its parent may change the files that both map.
  const volatile uint8_t* disowned = nullptr;
  // For a shared lock: brings this process up to date, each time that it comes to hold the lock.
  std::function<void()> on_entry;
  bool entered = false;  // set by on_entry, so that it is not called again within this hold

 private:
  bool enter() {
    owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    depth_ = 1;
    entered = false;
    return true;
  }

  Mutex local_mutex_;
  Mutex* mutex_ = &local_mutex_;
  std::atomic<std::thread::id> owner_{};
  int depth_ = 0;
};

}  // namespace replaybank
