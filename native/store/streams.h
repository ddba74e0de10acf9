// Each stream's latest episode record. Small codes, as vector environments use, skip the hashing.
#pragma once

#include <array>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "store/episodes.h"

namespace replaybank {

class Streams {
 public:
  Streams() { clear(); }

  uint32_t find(int64_t stream) const {
    if (is_direct(stream)) return direct_[stream];
    const auto entry = hashed_.find(stream);
    return entry == hashed_.end() ? kNoRecord : entry->second;
  }

  void set(int64_t stream, uint32_t record) {
    (is_direct(stream) ? direct_[stream] : hashed_[stream]) = record;
  }

  void erase(int64_t stream) {
    if (is_direct(stream)) {
      direct_[stream] = kNoRecord;
    } else {
      hashed_.erase(stream);
    }
  }

  void clear() {
    direct_.fill(kNoRecord);
    hashed_ = {};
  }

  std::vector<int64_t> all() const {
    std::vector<int64_t> streams;
    for (size_t stream = 0; stream < kDirect; ++stream) {
      if (direct_[stream] != kNoRecord) streams.push_back(static_cast<int64_t>(stream));
    }
    for (const auto& entry : hashed_) streams.push_back(entry.first);
    return streams;
  }

  // Forgets the entries that fail `is_current(record, stream)`, if there have come to be many.
  template <class IsCurrent>
  void sweep(IsCurrent is_current) {
    if (hashed_.size() < sweep_at_) return;
    std::erase_if(hashed_,
                  [&](const auto& entry) { return !is_current(entry.second, entry.first); });
    sweep_at_ = 2 * hashed_.size() + kDirect;
  }

 private:
  static constexpr size_t kDirect = 1024;
  static bool is_direct(int64_t stream) { return static_cast<uint64_t>(stream) < kDirect; }

  std::array<uint32_t, kDirect> direct_;
  std::unordered_map<int64_t, uint32_t> hashed_;
  size_t sweep_at_ = kDirect;
};

}  // namespace replaybank
