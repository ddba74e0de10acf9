#include "store/episodes.h"

#include <algorithm>

#include "bytes.h"

namespace replaybank {

Episodes::Episodes(size_t tail_bytes, int file)
    : region_(0, file), record_bytes_(sizeof(Episode) + round_up(tail_bytes, alignof(Episode))) {}

void Episodes::reserve(size_t count) {
  if (spare() >= count) return;
  region_.grow(std::max(used_ + count, room_ + room_ / 2) * record_bytes_);
  room_ = region_.size() / record_bytes_;
}

uint32_t Episodes::acquire() {
  ++used_;
  if (first_free_ == kNoRecord) return extent_++;
  const uint32_t record = first_free_;
  first_free_ = (*this)[record].older;
  return record;
}

void Episodes::release(uint32_t record) {
  (*this)[record].serial = -1;
  (*this)[record].older = first_free_;
  first_free_ = record;
  --used_;
}

void Episodes::clear() {
  extent_ = used_ = dormant_ = 0;
  first_free_ = oldest_dormant_ = newest_dormant_ = kNoRecord;
}

uint32_t Episodes::put_to_sleep(uint32_t record) {
  (*this)[record].older = newest_dormant_;
  (*this)[record].newer = kNoRecord;
  (newest_dormant_ == kNoRecord ? oldest_dormant_ : (*this)[newest_dormant_].newer) = record;
  newest_dormant_ = record;
  return ++dormant_ > kMostDormant ? oldest_dormant_ : kNoRecord;
}

void Episodes::wake(uint32_t record) {
  const Episode& episode = (*this)[record];
  (episode.older == kNoRecord ? oldest_dormant_ : (*this)[episode.older].newer) = episode.newer;
  (episode.newer == kNoRecord ? newest_dormant_ : (*this)[episode.newer].older) = episode.older;
  --dormant_;
}

}  // namespace replaybank
