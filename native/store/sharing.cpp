// The store's part in being mapped by several processes.
//
// Each works on its own copy of the counters, which it loads on taking the lock and commits after
// each change. It also keeps its own map of streams, whose entries another process can outdate by
// evicting their episodes.
#include <signal.h>

#include <cerrno>
#include <fstream>
#include <string>
#include <unordered_map>
#include <utility>

#include "store/store.h"

namespace replaybank {
namespace {

constexpr int64_t kPidMask = INT32_MAX;

// A process that its parent has yet to join is a zombie: Z follows its name.
bool has_exited(int64_t writer) {
  const auto pid = static_cast<pid_t>(writer & kPidMask);
  if (kill(pid, 0) != 0) return errno == ESRCH;
  std::string status;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), status);
  const size_t name_end = status.rfind(')');
  return name_end != std::string::npos && status.compare(name_end, 3, ") Z") == 0;
}

}  // namespace

struct Store::Snapshot {
  State store;
  Episodes::State episodes;
  Blobs::State blobs;
  Pace::State pace;
};

void Store::share(int control, int log, Files files, bool create) {
  journal_ = std::make_unique<Journal>(control, log, files, create);
  lock.share(journal_->mutex());
  if (create) commit();
}

[[gnu::noinline]] void Store::commit_shared() {
  journal_->commit(Snapshot{state_, episodes_.state, packer_.blobs.state, pace.state});
}

void Store::catch_up(const std::function<void()>& follow_catalog) {
  const auto committed = journal_->recover<Snapshot>();
  const bool outdated = committed.store.edition != followed_;
  if (outdated) [[unlikely]] {
    followed_ = kLost;
    state_ = {.edition = committed.store.edition};  // so that the fields can be defined
    follow_catalog();
  }
  state_ = committed.store;
  pace.state = committed.pace;
  episodes_.resume(committed.episodes);
  packer_.resume(committed.blobs);
  followed_ = state_.edition;
  if (outdated) [[unlikely]]
    adopt_streams();
  if (std::exchange(state_.refilling, false)) [[unlikely]]
    clear();
}

void Store::publish() {
  followed_ = ++state_.edition;
  commit();
}

// A process that lets go of a buffer and attaches again goes on with its episodes.
void Store::adopt_streams() {
  for (uint32_t record = 0; record < episodes_.extent(); ++record) {
    const Episode& episode = episodes_[record];
    if (episode.serial >= 0 && episode.writer == writer && episode.open()) {
      streams_.set(episode.stream, record);
    }
  }
}

bool Store::is_own(uint32_t record, int64_t stream) const {
  if (record >= episodes_.extent()) return false;
  const Episode& episode = episodes_[record];
  return episode.serial >= 0 && episode.writer == writer && episode.stream == stream;
}

void Store::cut_abandoned() {
  std::unordered_map<int64_t, bool> exited{{writer, false}};
  for (uint32_t record = 0; record < episodes_.extent(); ++record) {
    const Episode& episode = episodes_[record];
    if (episode.serial < 0 || !episode.open()) continue;
    const auto [known, is_new] = exited.try_emplace(episode.writer);
    if (is_new) known->second = has_exited(episode.writer);
    if (!known->second) continue;
    truncate(record);
    commit();
  }
}

// Two processes' streams never share a code, but by a chance of one in 2^62.
int64_t Store::foreign_code(const Episode& episode) {
  uint64_t bits = static_cast<uint64_t>(episode.stream) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 29) + static_cast<uint64_t>(episode.writer);
  bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
  return static_cast<int64_t>(bits >> 2 | uint64_t{1} << 62);
}

}  // namespace replaybank
