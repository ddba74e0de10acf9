// A pool of episode records. Each is followed by its tail: the one observation that no step holds,
// which is the newest while the episode is open and the final one afterwards.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "bytes.h"
#include "shared/journal.h"
#include "store/layout.h"

namespace replaybank {

constexpr uint32_t kNoRecord = UINT32_MAX;

struct Episode {
  int64_t serial;     // counts episodes from 0; -1 in a free record
  int64_t stream;     // the writer's code for it
  int64_t writer;     // the process that writes it, if the store is shared
  int64_t oldest_id;  // of the steps still held
  int64_t last_id;
  int64_t length;  // evicted steps included
  uint32_t held;
  End end;
  uint32_t older, newer;  // neighbours among the dormant records; `older` also chains free ones

  bool open() const { return end == End::Open; }
  bool whole() const { return held == length; }
  int64_t oldest_time() const { return length - held; }
  int64_t time_of(const Head& head) const {
    return length - 1 - static_cast<uint32_t>(static_cast<uint32_t>(length - 1) - head.time);
  }
};

// An open episode whose steps have all been evicted is dormant: its record is kept, so that the
// stream's next step is not taken for the start of an episode. Streams can vanish without ending
// their episodes, so only the newest kMostDormant are kept.
class Episodes {
 public:
  static constexpr uint32_t kMostDormant = 1024;

  struct State {
    size_t room = 0;
    uint32_t extent = 0, used = 0, first_free = kNoRecord;
    uint32_t dormant = 0, oldest_dormant = kNoRecord, newest_dormant = kNoRecord;
  };

  explicit Episodes(JournaledRegion region = {}, size_t tail_bytes = 0)
      : region_(std::move(region)),
        record_bytes_(sizeof(Episode) + round_up(tail_bytes, alignof(Episode))) {}

  const Episode& operator[](uint32_t record) const { return at(record); }
  const std::byte* tail(uint32_t record) const {
    return reinterpret_cast<const std::byte*>(&at(record) + 1);
  }
  Episode& edit(uint32_t record) { return region_.edit(at(record)); }
  std::byte* edit_tail(uint32_t record) {
    region_.save(tail(record), record_bytes_ - sizeof(Episode));
    return reinterpret_cast<std::byte*>(&at(record) + 1);
  }

  uint32_t extent() const { return state.extent; }  // every record in use is below this
  size_t bytes() const { return state.extent * record_bytes_; }

  // Makes room for `count` more records, moving them if need be.
  void reserve(size_t count) {
    if (state.room - state.used < count) grow(count);
  }
  // Precondition: room was reserved.
  uint32_t acquire() {
    ++state.used;
    if (state.first_free == kNoRecord) return state.extent++;
    return std::exchange(state.first_free, (*this)[state.first_free].older);
  }
  void release(uint32_t record) {
    Episode& episode = edit(record);
    episode.serial = -1;
    episode.older = std::exchange(state.first_free, record);
    --state.used;
  }
  void clear() { state = {.room = state.room}; }
  // Goes on from where another process left off.
  void resume(const State& committed) {
    region_.grow(committed.room * record_bytes_);
    state = committed;
  }

  // Returns the record that has been dormant longest if there are now too many, else kNoRecord.
  uint32_t put_to_sleep(uint32_t record) {
    Episode& episode = edit(record);
    episode.older = std::exchange(state.newest_dormant, record);
    episode.newer = kNoRecord;
    (episode.older == kNoRecord ? state.oldest_dormant : edit(episode.older).newer) = record;
    return ++state.dormant > kMostDormant ? state.oldest_dormant : kNoRecord;
  }
  void wake(uint32_t record) {
    const Episode& episode = (*this)[record];
    (episode.older == kNoRecord ? state.oldest_dormant : edit(episode.older).newer) = episode.newer;
    (episode.newer == kNoRecord ? state.newest_dormant : edit(episode.newer).older) = episode.older;
    --state.dormant;
  }

  State state;

 private:
  Episode& at(uint32_t record) const {
    return *reinterpret_cast<Episode*>(region_.data() + record * record_bytes_);
  }
  void grow(size_t count) {
    region_.grow(std::max(state.used + count, state.room + state.room / 2) * record_bytes_);
    state.room = region_.size() / record_bytes_;
  }

  JournaledRegion region_;
  size_t record_bytes_;
};

}  // namespace replaybank
