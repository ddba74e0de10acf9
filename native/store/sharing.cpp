#include "store/sharing.h"

#include <unordered_map>
#include <utility>

#include "store/store.h"

namespace replaybank {

struct Sharing::Snapshot {
  Store::State store;
  State sharing;
  Episodes::State episodes;
  Blobs::State blobs;
  RateLimiter::State rate_limiter;
};

Sharing::Sharing(Store& store, int control, int log, Files files, bool create)
    : journal(control, log, files, create), store_(store) {
  store.lock.share(journal.mutex());
  if (create) commit();
}

REPLAYBANK_NOINLINE void Sharing::commit() {
  journal.commit(Snapshot{store_.state_, state_, store_.episodes_.state, store_.codec_.blobs.state,
                          store_.rate_limiter.state});
}

bool Sharing::catch_up(const std::function<void()>& follow_catalog) {
  const auto committed = journal.recover<Snapshot>();
  const bool outdated = committed.sharing.edition != followed_;
  if (outdated) [[unlikely]] {
    if (!follow_catalog) return false;
    followed_ = kLost;
    store_.state_ = {};  // so that the fields can be defined
    state_ = {.edition = committed.sharing.edition};
    follow_catalog();
  }
  store_.state_ = committed.store;
  state_ = committed.sharing;
  store_.rate_limiter.state = committed.rate_limiter;
  store_.episodes_.resume(committed.episodes);
  store_.codec_.resume(committed.blobs);
  followed_ = state_.edition;
  if (outdated) [[unlikely]]
    adopt_streams();
  if (std::exchange(state_.refilling, false)) [[unlikely]]
    store_.clear();
  return true;
}

// A process that lets go of a buffer and attaches again goes on with its episodes.
void Sharing::adopt_streams() {
  for (uint32_t record = 0; record < store_.episodes_.extent(); ++record) {
    const Episode& episode = store_.episodes_[record];
    if (episode.serial >= 0 && episode.writer == store_.writer && episode.open()) {
      store_.streams_.set(episode.stream, record);
    }
  }
}

bool Sharing::is_current(uint32_t record, int64_t stream) const {
  if (record >= store_.episodes_.extent()) return false;
  const Episode& episode = store_.episodes_[record];
  return episode.serial >= 0 && episode.writer == store_.writer && episode.stream == stream;
}

void Sharing::cut_abandoned() {
  std::unordered_map<int64_t, bool> exited{{store_.writer, false}};
  for (uint32_t record = 0; record < store_.episodes_.extent(); ++record) {
    const Episode& episode = store_.episodes_[record];
    if (episode.serial < 0 || !episode.open()) continue;
    const auto [known, is_new] = exited.try_emplace(episode.writer);
    if (is_new) known->second = has_exited(static_cast<int>(episode.writer & INT32_MAX));
    if (!known->second) continue;
    store_.truncate(record);
    commit();
  }
}

// Two processes' streams never share a code, but by a chance of one in 2^62.
int64_t Sharing::foreign_code(int64_t stream, int64_t writer) {
  uint64_t bits = static_cast<uint64_t>(stream) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 29) + static_cast<uint64_t>(writer);
  bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
  return static_cast<int64_t>(bits >> 2 | uint64_t{1} << 62);
}

}  // namespace replaybank
