// Keeps a store in step with the other processes that map it.
//
// Each works on a private copy of the counters, which it loads on taking the lock and commits after
// each change. Its map of streams is private too, and another process can outdate an entry by
// evicting that episode.
#pragma once

#include <functional>

#include "shared/journal.h"

namespace replaybank {

class Store;

// Every call needs the store's lock.
class Sharing {
 public:
  // The store must be new.
  Sharing(Store& store, int control, int log, Files files, bool create);

  // Loads the counters, on taking the lock. `follow_catalog` defines the store's fields, if they
  // may have changed; if that is needed but empty, nothing is loaded and the result is false.
  bool catch_up(const std::function<void()>& follow_catalog);

  void commit();
  // A change to the catalog lies between these two. If publish() never comes, it is dropped.
  void draft() { followed_ = kLost; }
  void publish() { followed_ = ++state_.edition, commit(); }
  int64_t edition() const { return state_.edition; }
  int64_t updates() const { return state_.updates; }
  void count_update() { ++state_.updates, commit(); }
  // Set and cleared within one hold of the lock. If the holder dies between, all steps go.
  void set_refilling(bool refilling) { state_.refilling = refilling, commit(); }

  // Whether the record still holds an episode of this process's stream.
  bool is_current(uint32_t record, int64_t stream) const;
  // Truncates the open episodes of processes that have exited.
  void cut_abandoned();
  // A code for another process's stream, which none of this one's has.
  static int64_t foreign_code(int64_t stream, int64_t writer);

  Journal journal;

 private:
  struct State {
    int64_t edition = 0, updates = 0;  // of the catalog, and of fields after they were written
    bool refilling = false;
  };
  struct Snapshot;
  static constexpr int64_t kLost = -1;

  void adopt_streams();

  Store& store_;
  State state_;
  int64_t followed_ = kLost;  // the edition of the catalog that the fields follow
};

}  // namespace replaybank
