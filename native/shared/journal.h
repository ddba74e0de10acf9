// Makes changes to a store that several processes map all or nothing, whenever one of them dies.
//
// Bytes that others could still read are saved to a log before they are changed. The store's
// counters are kept twice, and a commit writes the idle copy. One word names the live copy and
// gives the log's length, so a single store commits. Whoever takes the lock and finds a log puts
// its bytes back.
#pragma once

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>
#include <vector>

#include "errors.h"
#include "platform/compiler.h"
#include "platform/region.h"
#include "platform/system.h"

namespace replaybank {

enum class Part : uint32_t { Steps, Episodes, Blobs };

// Descriptors of files to map in place of memory, by Part.
using Files = std::array<int, 3>;

class Journal {
 public:
  static constexpr size_t kEntryBytes = 16;  // that an entry takes beyond the bytes saved

  // The descriptors must outlive it. The first process of all passes `create`.
  Journal(int control, int log, Files files, bool create)
      : control_(sizeof(Control), control), log_(0, log), log_file_(log), files_(files) {
    if (create) mutex().make_shared();
  }

  Mutex& mutex() const { return control().mutex; }

  // The rest need the mutex. This makes room for the most that one change will save.
  void reserve(size_t bytes) { log_.grow(bytes); }

  void save(Part part, size_t offset, const void* bytes, size_t count) {
    const uint64_t position = control().position;
    const Entry entry{offset, count, static_cast<uint64_t>(part)};
    std::byte* to = log_.data() + position / 2;
    std::memcpy(to, bytes, count);
    std::memcpy(to + count, &entry, sizeof entry);
    move_to(position + 2 * (count + sizeof entry));
  }

  template <class Counters>
  void commit(const Counters& counters) {
    static_assert(std::is_trivially_copyable_v<Counters> && sizeof counters <= kCountersBytes);
    const uint64_t idle = ~control().position & 1;
    std::memcpy(control().counters[idle], &counters, sizeof counters);
    move_to(idle);
  }

  // Undoes what was not committed, and returns the counters that were.
  template <class Counters>
  Counters recover() {
    if (control().position > 1) [[unlikely]]
      undo();
    Counters counters;
    std::memcpy(&counters, control().counters[control().position], sizeof counters);
    return counters;
  }

 private:
  static constexpr size_t kCountersBytes = 192;

  struct Control {
    Mutex mutex;
    alignas(64) uint64_t position;  // twice the log's length, plus the live copy's number
    alignas(64) std::byte counters[2][kCountersBytes];
  };
  // It follows its bytes, so that the log can be walked backwards.
  struct Entry {
    uint64_t offset;
    uint64_t count : 62, part : 2;
  };
  static_assert(sizeof(Entry) == kEntryBytes);

  Control& control() const { return *control_.as<Control>(); }

  // Through the files, since the process that died may have mapped more of them than this one has.
  // Dying here does no harm: the next process starts again.
  REPLAYBANK_NOINLINE void undo() {
    std::vector<std::byte> log(control().position / 2);
    bool ok = read_at(log_file_, log.data(), log.size(), 0);
    for (size_t end = log.size(); ok && end > 0;) {
      Entry entry;
      std::memcpy(&entry, log.data() + end - sizeof entry, sizeof entry);
      end -= sizeof entry + entry.count;
      ok = write_at(files_[entry.part], log.data() + end, entry.count, entry.offset);
    }
    if (!ok) {
      const std::string cause = std::strerror(errno);
      throw FileAccessError("cannot undo the half-made write of a process that died: " + cause);
    }
    move_to(control().position & 1);
  }

  // A process stops between two instructions, so only the compiler's order has to be fixed.
  void move_to(uint64_t position) {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    *static_cast<volatile uint64_t*>(&control().position) = position;
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }

  Region control_, log_;
  int log_file_;
  Files files_;
};

// A region whose changes go through the journal, if there is one.
class JournaledRegion : public Region {
 public:
  JournaledRegion() = default;
  JournaledRegion(size_t bytes, Part part, Files files, Journal* journal)
      : Region(bytes, files[static_cast<size_t>(part)]), part_(part), journal_(journal) {}

  // To be called before changing these bytes, unless nothing committed refers to them.
  void save(const void* start, size_t bytes) const {
    if (!journal_) [[likely]]
      return;
    journal_->save(part_, static_cast<const std::byte*>(start) - data(), start, bytes);
  }
  template <class T>
  T& edit(T& value) const {
    save(&value, sizeof value);
    return value;
  }

 private:
  Part part_{};
  Journal* journal_ = nullptr;
};

}  // namespace replaybank
