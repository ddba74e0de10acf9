// One ring of steps in arrival order: slot = id modulo capacity. A step links to its successor,
// whose obs is its next_obs, and to its episode's record. Nothing here is a pointer, and nothing
// here locks: callers hold `lock` around every use. Each change ends with a commit().
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "platform/region.h"
#include "shared/lock.h"
#include "shared/rate_limiter.h"
#include "store/episodes.h"
#include "store/frame_codec.h"
#include "store/layout.h"
#include "store/sharing.h"
#include "store/streams.h"
#include "store/write_warnings.h"

namespace replaybank {

constexpr int kIdBits = 52;       // the bits above these are left to a Mix
constexpr int64_t kPadding = -1;  // the id of a step that is not there

// Steps to be written, as one contiguous array for each field.
struct Steps {
  size_t count = 0;
  const std::byte* const* values = nullptr;    // one for each field
  const std::byte* const* next_obs = nullptr;  // one for each observation field
  const float* reward = nullptr;
  const uint8_t* terminated = nullptr;
  const uint8_t* truncated = nullptr;
  const uint8_t* next_known = nullptr;  // null: all known
  // Only when a checkpoint is replayed: each step's episode, and its time in that.
  const int64_t* serials = nullptr;
  const int64_t* times = nullptr;

  End end(size_t i) const {
    return end_of(terminated[i], truncated[i], !next_known || next_known[i]);
  }
};

class Store {
 public:
  explicit Store(int64_t capacity);

  // Sets the fields, which can be done again until the first step is written.
  void define(const std::vector<FieldSpec>& specs, size_t obs_count, Compressor compressor,
              Files files);

  // Makes room for all that the coming appends may need, so that none can fail halfway.
  void reserve(size_t steps, size_t episodes);
  // Writes step `i` and returns its id. Precondition: room was reserved.
  int64_t append(int64_t stream, const Steps& steps, size_t i);
  // Writes consecutive steps of one stream, making the room itself, and returns the first id.
  int64_t extend(int64_t stream, const Steps& steps);
  void cut(int64_t stream);
  // Leaves the streams of other processes alone, unless those have exited.
  void cut_all();
  // This process's streams that have an open episode, in the order of those episodes.
  std::vector<int64_t> open_streams() const;
  void clear();
  // Sets one field, which is not the observation's, from a value for each held id.
  void overwrite(size_t field, std::span<const int64_t> ids, const std::byte* values);

  // For restoring. reset() starts a new history, from id 0; skip_to() evicts every step, and
  // numbers the next step and episode.
  void reset();
  void skip_to(int64_t first_id, int64_t next_serial);
  int64_t history() const { return state_.history; }
  int64_t next_serial() const { return state_.next_serial; }

  // Makes the changes so far stand even if this process dies.
  void commit() {
    if (sharing) [[unlikely]]
      sharing->commit();
  }
  int64_t stream_of(const Episode& episode) const {
    if (episode.writer == writer) return episode.stream;
    return Sharing::foreign_code(episode.stream, episode.writer);
  }

  int64_t capacity() const { return capacity_; }
  int64_t first_id() const { return state_.first_id; }
  int64_t next_id() const { return state_.next_id; }
  int64_t size() const { return state_.next_id - state_.first_id; }
  int64_t cuts() const { return state_.cuts; }  // episodes ended by anything but a step's flag
  int64_t whole_episodes() const { return state_.whole_episodes; }
  size_t bytes() const;
  const Layout& layout() const { return layout_; }
  const Episodes& episodes() const { return episodes_; }

  bool holds(int64_t id) const { return id >= state_.first_id && id < state_.next_id; }
  // Throws UnknownIdError unless each id is held, or is padding where that is allowed.
  void require_held(std::span<const int64_t> ids, bool allow_padding = false) const;
  // Throws UnknownIdError unless each id has been given out, evicted since or not.
  void require_issued(std::span<const int64_t> ids) const;

  // Where the rows are. A loop's local copy stays in registers, whatever bytes the loop writes.
  struct Rows {
    std::byte* data;
    size_t row_bytes, head_offset;
    int64_t lap_start, capacity;

    // Precondition: first_id() <= id < first_id() + capacity().
    size_t slot_of(int64_t id) const {
      const int64_t slot = id - lap_start;
      return static_cast<size_t>(slot >= capacity ? slot - capacity : slot);
    }
    std::byte* at(size_t slot) const { return data + slot * row_bytes; }
    Head& head_at(size_t slot) const { return *reinterpret_cast<Head*>(at(slot) + head_offset); }
    Head& head(int64_t id) const { return head_at(slot_of(id)); }
  };
  Rows rows() const {
    return {steps_.data(), layout_.row_bytes, layout_.head_offset, state_.lap_start, capacity_};
  }
  size_t slot_of(int64_t id) const { return rows().slot_of(id); }
  int64_t id_at(size_t slot) const {
    const int64_t id = state_.lap_start + static_cast<int64_t>(slot);
    return id < state_.first_id ? id + capacity_ : id;
  }
  Head& head_at(size_t slot) const { return rows().head_at(slot); }
  Head& head(int64_t id) const { return rows().head(id); }
  std::byte* value(const Field& field, size_t slot) const {
    return steps_.data() + field.offset + slot * field.stride;
  }

  // Copies out a held step's value of an indirect field. Unless that is compressed, several
  // threads may do so at once.
  void unpack(const Field& field, int64_t id, std::byte* to) const;

  mutable Lock lock;
  WriteWarnings warnings;
  RateLimiter rate_limiter;
  std::unique_ptr<Sharing> sharing;  // null unless several processes map the store
  int64_t writer = 0;  // if shared: names this process, and has its pid in the low 31 bits

 private:
  friend class Sharing;

  struct State {
    int64_t first_id = 0, next_id = 0;
    int64_t lap_start = 0;  // first_id rounded down to a multiple of the capacity
    int64_t next_serial = 0, cuts = 0, whole_episodes = 0, history = 0;
    int64_t written = 0;  // steps, of which each has touched a slot
  };

  std::span<const Field> obs_fields() const { return {layout_.fields.data(), layout_.obs_count}; }
  bool starts_at_tail(uint32_t record, const Steps& steps, size_t i) const;
  bool leads_to(const Steps& steps, size_t before, size_t after) const;
  uint32_t episode_for(int64_t stream, const Steps& steps, size_t i);
  uint32_t start_episode(int64_t stream, const Steps& steps, size_t i);
  void leave_episode(uint32_t latest, bool joins, const Steps& steps, size_t i);
  void count_ended(const Episode& episode, const Steps& steps, size_t i);
  std::vector<size_t> run_ends(const Steps& steps) const;
  void append_successors(const Steps& steps, size_t begin, size_t end);
  void write_values(size_t slot, const Steps& steps, size_t i);
  void write_tail(uint32_t record, const Steps& steps, size_t i);
  Reference& reference(const Field& field, size_t slot) const {
    return *reinterpret_cast<Reference*>(value(field, slot));
  }
  Reference pack(size_t field, const Episode& episode, const Steps& steps, size_t i);
  void truncate(uint32_t record);
  void evict_oldest();
  void forget(uint32_t record);
  void set_link(int64_t id, int32_t link) { steps_.edit(head(id).link) = link; }

  uint32_t latest_of(int64_t stream) const {
    const uint32_t record = streams_.find(stream);
    return !sharing || sharing->is_current(record, stream) ? record : kNoRecord;
  }

  int64_t capacity_;
  State state_;
  Layout layout_;
  JournaledRegion steps_;
  Episodes episodes_;
  Streams streams_;
  FrameCodec codec_;
  int64_t id_before_episode_ = kPadding;  // the last step of the stream that last began an episode

  // Scratch space for the indirect fields.
  Region frame_scratch_;
  std::vector<Reference> packed_;  // by field
};

}  // namespace replaybank
