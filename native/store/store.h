// One ring of steps in arrival order: slot = id modulo capacity. A step links to its successor,
// whose obs is its next_obs, and to its episode's record. Nothing here is a pointer, and nothing
// here locks: callers hold `lock` around every use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "store/episodes.h"
#include "store/layout.h"
#include "store/lock.h"
#include "store/mistakes.h"
#include "store/packer.h"
#include "store/region.h"
#include "store/streams.h"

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

// Descriptors of empty files to map in place of memory.
struct Files {
  int steps = kNoFile, episodes = kNoFile, blobs = kNoFile;
};

class Store {
 public:
  explicit Store(int64_t capacity);

  // Sets the fields, which can be done again until the first step is written.
  void define(const std::vector<FieldSpec>& specs, size_t obs_count, Codec codec, Files files);

  // Makes room for all that the coming appends may need, so that none can fail halfway.
  void reserve(size_t steps, size_t episodes);
  // Writes step `i` and returns its id. Precondition: room was reserved.
  int64_t append(int64_t stream, const Steps& steps, size_t i);
  // Writes consecutive steps of one stream, making the room itself, and returns the first id.
  int64_t extend(int64_t stream, const Steps& steps);
  void cut(int64_t stream);
  void cut_all();
  void clear();
  // Sets one field, which is not the observation's, from a value for each held id.
  void overwrite(size_t field, std::span<const int64_t> ids, const std::byte* values);

  // For restoring. reset() starts a new history, from id 0; skip_to() evicts every step, and
  // numbers the next step and episode.
  void reset();
  void skip_to(int64_t first_id, int64_t next_serial);
  int64_t history() const { return history_; }
  int64_t next_serial() const { return next_serial_; }

  int64_t capacity() const { return capacity_; }
  int64_t first_id() const { return first_id_; }
  int64_t next_id() const { return next_id_; }
  int64_t size() const { return next_id_ - first_id_; }
  int64_t cuts() const { return cuts_; }  // episodes ended by anything but a step's own flag
  int64_t whole_episodes() const { return whole_episodes_; }
  size_t bytes() const;
  const Layout& layout() const { return layout_; }
  const Episodes& episodes() const { return episodes_; }

  bool holds(int64_t id) const { return id >= first_id_ && id < next_id_; }
  // Throws UnknownIdError unless each id is held, or is padding where that is allowed.
  void require_held(std::span<const int64_t> ids, bool allow_padding = false) const;
  // Throws UnknownIdError unless each id has been given out, evicted since or not.
  void require_issued(std::span<const int64_t> ids) const;

  // Precondition: first_id() <= id < first_id() + capacity().
  size_t slot_of(int64_t id) const {
    const int64_t slot = id - lap_start_;
    return static_cast<size_t>(slot >= capacity_ ? slot - capacity_ : slot);
  }
  int64_t id_at(size_t slot) const {
    const int64_t id = lap_start_ + static_cast<int64_t>(slot);
    return id < first_id_ ? id + capacity_ : id;
  }
  std::byte* row(size_t slot) const { return steps_.data() + slot * layout_.row_bytes; }
  Head& head_at(size_t slot) const {
    return *reinterpret_cast<Head*>(row(slot) + layout_.head_offset);
  }
  Head& head(int64_t id) const { return head_at(slot_of(id)); }
  std::byte* value(const Field& field, size_t slot) const {
    return steps_.data() + field.offset + slot * field.stride;
  }

  // Copies out a held step's value of an indirect field.
  void unpack(const Field& field, int64_t id, std::byte* to) const;

  mutable Lock lock;
  bool disowned = false;  // in a forked child, whose parent still writes to the same files
  Mistakes mistakes;

 private:
  std::span<const Field> obs_fields() const { return {layout_.fields.data(), layout_.obs_count}; }
  bool starts_at_tail(uint32_t record, const Steps& steps, size_t i) const;
  bool leads_to(const Steps& steps, size_t before, size_t after) const;
  uint32_t episode_for(int64_t stream, const Steps& steps, size_t i);
  std::vector<size_t> stops_of(const Steps& steps) const;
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

  int64_t capacity_;
  int64_t first_id_ = 0, next_id_ = 0;
  int64_t lap_start_ = 0;  // first_id_ rounded down to a multiple of the capacity
  int64_t next_serial_ = 0, cuts_ = 0, whole_episodes_ = 0, history_ = 0;
  int64_t written_ = 0;  // steps, of which each has touched a slot
  Layout layout_;
  Region steps_;
  Episodes episodes_;
  Streams streams_;
  Packer packer_;

  // Scratch space for the indirect fields.
  Region frame_scratch_;
  std::vector<Reference> packed_;  // by field
  mutable std::vector<FrameView> views_;
};

}  // namespace replaybank
