// The store's lock. It is recursive, so Python can hold it across several native calls.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

namespace replaybank {

class Lock {
 public:
  bool held_here() const {
    return owner_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }

  bool try_lock() {
    if (!held_here() && !mutex_.try_lock()) return false;
    enter();
    return true;
  }

  void lock() {
    if (!held_here()) mutex_.lock();
    enter();
  }

  // Precondition: held_here().
  void unlock() {
    if (--depth_ > 0) return;
    owner_.store({}, std::memory_order_relaxed);
    mutex_.unlock();
  }

 private:
  void enter() {
    owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    ++depth_;
  }

  std::mutex mutex_;
  std::atomic<std::thread::id> owner_{};
  int depth_ = 0;
};

}  // namespace replaybank
