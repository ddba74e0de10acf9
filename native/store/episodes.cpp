#include "store/episodes.h"

#include <algorithm>
#include <utility>

#include "bytes.h"

namespace replaybank {

Episodes::Episodes(JournaledRegion region, size_t tail_bytes)
    : region_(std::move(region)),
      record_bytes_(sizeof(Episode) + round_up(tail_bytes, alignof(Episode))) {}

void Episodes::grow(size_t count) {
  region_.grow(std::max(state.used + count, state.room + state.room / 2) * record_bytes_);
  state.room = region_.size() / record_bytes_;
}

void Episodes::resume(const State& committed) {
  region_.grow(committed.room * record_bytes_);
  state = committed;
}

uint32_t Episodes::acquire() {
  ++state.used;
  if (state.first_free == kNoRecord) return state.extent++;
  return std::exchange(state.first_free, (*this)[state.first_free].older);
}

void Episodes::release(uint32_t record) {
  Episode& episode = edit(record);
  episode.serial = -1;
  episode.older = std::exchange(state.first_free, record);
  --state.used;
}

uint32_t Episodes::put_to_sleep(uint32_t record) {
  Episode& episode = edit(record);
  episode.older = std::exchange(state.newest_dormant, record);
  episode.newer = kNoRecord;
  (episode.older == kNoRecord ? state.oldest_dormant : edit(episode.older).newer) = record;
  return ++state.dormant > kMostDormant ? state.oldest_dormant : kNoRecord;
}

void Episodes::wake(uint32_t record) {
  const Episode& episode = (*this)[record];
  (episode.older == kNoRecord ? state.oldest_dormant : edit(episode.older).newer) = episode.newer;
  (episode.newer == kNoRecord ? state.newest_dormant : edit(episode.newer).older) = episode.older;
  --state.dormant;
}

}  // namespace replaybank
