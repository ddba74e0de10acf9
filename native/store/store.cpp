#include "store/store.h"

#include <algorithm>
#include <string>
#include <utility>

#include "bytes.h"
#include "errors.h"

namespace replaybank {
namespace {

constexpr size_t kRoughCompression = 64;

// A bound on what one change saves: a tail or a value, a dozen records, and for each indirect
// field half a dozen segments' counts.
size_t most_saved(const Layout& layout) {
  const size_t entries = 16 + 8 * layout.indirect.size();
  return layout.given_bytes + entries * (sizeof(Episode) + Journal::kEntryBytes);
}

[[noreturn]] void throw_unknown(const Store& store, int64_t id) {
  const bool evicted = id >= 0 && id < store.first_id();
  std::string message = "step id " + std::to_string(id);
  message += evicted ? " has been evicted; " : " was never given out by this buffer; ";
  message += store.size() == 0 ? "the buffer is empty"
                               : "it holds ids " + std::to_string(store.first_id()) + " to " +
                                     std::to_string(store.next_id() - 1);
  if (id >> kIdBits > 0) message += " (ids from a Mix go to the mix, or through mix.split)";
  throw UnknownIdError(message);
}

}  // namespace

Store::Store(int64_t capacity) : capacity_(capacity) {
  require(capacity >= 1 && capacity <= INT32_MAX, "capacity out of range");
}

void Store::define(const std::vector<FieldSpec>& specs, size_t obs_count, Compressor compressor,
                   Files files) {
  require(state_.next_id == 0, "the fields are fixed once a step has been written");
  const auto slots = static_cast<size_t>(capacity_);
  Layout layout(slots, specs, obs_count);
  size_t most_frames = 1;
  for (const Field& field : layout.fields) {
    require(!field.compressed || (compressor.compress && compressor.decompress),
            "there is no codec");
    most_frames = std::max(most_frames, field.stack.frames);
  }
  Journal* journal = sharing ? &sharing->journal : nullptr;
  auto region = [&](size_t bytes, Part part) {
    return JournaledRegion(bytes, part, files, journal);
  };
  if (journal) journal->reserve(most_saved(layout));
  JournaledRegion steps = region(layout.total_bytes, Part::Steps);
  steps.fix_at(layout.total_bytes);
  Region scratch(layout.largest_indirect);
  Episodes episodes(region(0, Part::Episodes), layout.tail_bytes);
  const size_t expected = slots * layout.frame_bytes;
  const size_t rough = std::max(expected, slots * layout.most_blob_bytes / kRoughCompression);
  // Each frame of a stack may bring its own key, and next_obs wants them all again.
  FrameCodec codec(Blobs(region(expected, Part::Blobs), layout.largest_indirect, rough), compressor,
                   layout.largest_indirect, 2 * (most_frames + 2) * layout.indirect.size());
  packed_.resize(std::max(packed_.size(), specs.size()));

  steps_ = std::move(steps);
  frame_scratch_ = std::move(scratch);
  episodes_ = std::move(episodes);
  codec_ = std::move(codec);
  layout_ = std::move(layout);
  state_.written = 0;
}

void Store::reserve(size_t steps, size_t episodes) {
  episodes_.reserve(
      std::min(episodes, static_cast<size_t>(capacity_) + Episodes::kMostDormant + 1));
  codec_.blobs.reserve(steps * layout_.most_blob_bytes);
}

int64_t Store::extend(int64_t stream, const Steps& steps) {
  const std::vector<size_t> stops = run_ends(steps);
  reserve(steps.count, stops.size() + 1);
  const int64_t first = state_.next_id;
  size_t i = 0;
  auto append_next = [&] {
    reserve(0, 1);  // in case another thread has changed the caller's flags since
    append(stream, steps, i++);
  };
  for (size_t stop : stops) {
    append_next();
    const size_t room =
        static_cast<size_t>(capacity_) - std::max<size_t>(size(), slot_of(state_.next_id - 1) + 1);
    const bool plain = !sharing && layout_.indirect.empty() && stop - i <= room;
    if (plain && i < stop) append_successors(steps, std::exchange(i, stop), stop);
    while (i < stop) append_next();
  }
  return first;
}

// The end of each run of steps in which every step continues the one before.
std::vector<size_t> Store::run_ends(const Steps& steps) const {
  bool shifted = true;  // next_obs is often the memory of obs itself, a row further on
  for (size_t f = 0; f < layout_.obs_count; ++f) {
    shifted &= steps.next_obs[f] == steps.values[f] + layout_.fields[f].bytes;
  }
  std::vector<size_t> stops;
  for (size_t i = 1; i < steps.count; ++i) {
    if (steps.end(i - 1) != End::Open || !(shifted || leads_to(steps, i - 1, i)))
      stops.push_back(i);
  }
  if (steps.count > 0) stops.push_back(steps.count);
  return stops;
}

// As append(), for steps that continue the newest one, and neither evict nor wrap around.
void Store::append_successors(const Steps& steps, size_t begin, size_t end) {
  const uint32_t record = head(state_.next_id - 1).episode;
  Episode& episode = episodes_.edit(record);
  head(state_.next_id - 1).link = 1;
  const size_t slot = slot_of(state_.next_id), count = end - begin;
  for (size_t i = 0; i < count; ++i) {
    const auto time = static_cast<uint32_t>(episode.length + static_cast<int64_t>(i));
    head_at(slot + i) = {1, steps.reward[begin + i], record, time};
  }
  for (size_t f = 0; f < layout_.fields.size(); ++f) {
    const Field field = layout_.fields[f];
    std::byte* to = value(field, slot);
    const std::byte* from = steps.values[f] + begin * field.bytes;
    with_copier(field.bytes, [=](auto copy) {
      for (size_t i = 0; i < count; ++i) copy(to + i * field.stride, from + i * field.bytes);
    });
  }
  warnings.note_continued(count);
  state_.next_id += static_cast<int64_t>(count);
  episode.length += static_cast<int64_t>(count);
  episode.held += static_cast<uint32_t>(count);
  episode.last_id = state_.next_id - 1;
  episode.end = steps.end(end - 1);
  head(episode.last_id).link = static_cast<int32_t>(episode.end);
  write_tail(record, steps, end - 1);
  if (!episode.open()) count_ended(episode, steps, end - 1);
  state_.written += static_cast<int64_t>(count);
}

REPLAYBANK_FLATTEN int64_t Store::append(int64_t stream, const Steps& steps, size_t i) {
  // The oldest step is then gone for good before its slot is written, and need not be saved.
  if (sharing && size() == capacity_) [[unlikely]] {
    evict_oldest();
    commit();
  }
  const uint32_t record = episode_for(stream, steps, i);
  Episode& episode = episodes_.edit(record);
  const int64_t id = state_.next_id;
  for (size_t field : layout_.indirect) packed_[field] = pack(field, episode, steps, i);

  // Counting and linking the step first keeps eviction from taking its episode away.
  if (episode.held == 0) {
    episode.oldest_id = id;
  } else {
    set_link(episode.last_id, static_cast<int32_t>(id - episode.last_id));
  }
  ++episode.held;
  ++episode.length;
  episode.last_id = id;
  if (size() == capacity_) evict_oldest();

  const size_t slot = slot_of(id);
  episode.end = steps.end(i);
  head_at(slot) = {static_cast<int32_t>(episode.end), steps.reward[i], record,
                   static_cast<uint32_t>(episode.length - 1)};
  write_values(slot, steps, i);
  write_tail(record, steps, i);
  if (!episode.open()) [[unlikely]]
    count_ended(episode, steps, i);
  state_.next_id = id + 1;
  ++state_.written;
  commit();
  return id;
}

// The stream's open episode if the step continues it, and otherwise a new one.
uint32_t Store::episode_for(int64_t stream, const Steps& steps, size_t i) {
  const uint32_t latest = latest_of(stream);
  const bool was_open = latest != kNoRecord && episodes_[latest].open();
  const bool joins = latest != kNoRecord && starts_at_tail(latest, steps, i) &&
                     (!steps.serials || steps.serials[i] == episodes_[latest].serial);
  // A terminated step needs no next_obs, so an obs that has not changed since may stand in for it.
  if (warnings.aliased && !(steps.terminated[i] && (joins || latest == kNoRecord))) [[unlikely]]
    warnings.note_aliased();
  if (was_open && joins) [[likely]] {
    warnings.note_continued(1);
    if (episodes_[latest].held == 0) episodes_.wake(latest);
    return latest;
  }
  leave_episode(latest, joins, steps, i);
  return start_episode(stream, steps, i);
}

// For a step that does not continue its stream's latest episode, if there is one.
REPLAYBANK_NOINLINE void Store::leave_episode(uint32_t latest, bool joins, const Steps& steps,
                                              size_t i) {
  id_before_episode_ = latest == kNoRecord ? kPadding : episodes_[latest].last_id;
  if (latest != kNoRecord && episodes_[latest].open()) {
    warnings.note_cut(state_.next_id, id_before_episode_);
    return truncate(latest);
  }
  warnings.note_continued(1);
  if (latest == kNoRecord || is_next_unknown(episodes_[latest].end)) return;
  // An observation that never changes says nothing either way.
  if (!(joins && leads_to(steps, i, i))) warnings.note_episode_start(joins);
}

REPLAYBANK_NOINLINE void Store::count_ended(const Episode& episode, const Steps& steps, size_t i) {
  state_.whole_episodes += episode.whole();
  warnings.note_end(steps.terminated[i], steps.truncated[i], episode.length);
}

REPLAYBANK_NOINLINE uint32_t Store::start_episode(int64_t stream, const Steps& steps, size_t i) {
  const uint32_t record = episodes_.acquire();
  const int64_t serial = steps.serials ? steps.serials[i] : state_.next_serial++;
  const int64_t evicted = steps.times ? steps.times[i] : 0;
  episodes_.edit(record) = {serial,  stream, writer,    0,         0,
                            evicted, 0,      End::Open, kNoRecord, kNoRecord};
  streams_.set(stream, record);
  if (sharing) streams_.sweep(std::bind_front(&Sharing::is_current, sharing.get()));
  return record;
}

bool Store::starts_at_tail(uint32_t record, const Steps& steps, size_t i) const {
  const std::byte* const* obs = steps.values;
  for (const Field& field : obs_fields()) {
    const std::byte* tail = episodes_.tail(record) + field.tail_offset;
    if (!same_bytes(tail, *obs++ + i * field.bytes, field.bytes)) return false;
  }
  return true;
}

bool Store::leads_to(const Steps& steps, size_t before, size_t after) const {
  for (size_t f = 0; f < layout_.obs_count; ++f) {
    const size_t bytes = layout_.fields[f].bytes;
    if (!same_bytes(steps.next_obs[f] + before * bytes, steps.values[f] + after * bytes, bytes)) {
      return false;
    }
  }
  return true;
}

void Store::write_values(size_t slot, const Steps& steps, size_t i) {
  const std::byte* const* from = steps.values;
  for (const Field& field : layout_.fields) {
    if (field.indirect()) [[unlikely]] {
      reference(field, slot) = packed_[from++ - steps.values];
    } else {
      copy_bytes(value(field, slot), *from++ + i * field.bytes, field.bytes);
    }
  }
}

void Store::write_tail(uint32_t record, const Steps& steps, size_t i) {
  const std::byte* const* from = is_next_unknown(steps.end(i)) ? steps.values : steps.next_obs;
  std::byte* tail = episodes_.edit_tail(record);
  for (const Field& field : obs_fields()) {
    copy_bytes(tail + field.tail_offset, *from++ + i * field.bytes, field.bytes);
  }
}

void Store::overwrite(size_t number, std::span<const int64_t> ids, const std::byte* values) {
  const Field& field = layout_.fields[number];
  if (field.indirect()) codec_.blobs.reserve(ids.size() * field.bytes);
  for (int64_t id : ids) {
    const std::byte* from = std::exchange(values, values + field.bytes);
    steps_.save(value(field, slot_of(id)), field.indirect() ? sizeof(Reference) : field.bytes);
    if (field.indirect()) {
      const Reference packed = codec_.pack(from, field.bytes, field.compressed, {});
      codec_.release(std::exchange(reference(field, slot_of(id)), packed));
    } else {
      copy_bytes(value(field, slot_of(id)), from, field.bytes);
    }
    commit();
  }
}

void Store::cut(int64_t stream) {
  const uint32_t record = latest_of(stream);
  if (record != kNoRecord && episodes_[record].open()) truncate(record);
  streams_.erase(stream);
  commit();
}

void Store::cut_all() {
  for (int64_t stream : streams_.all()) cut(stream);
  if (sharing) sharing->cut_abandoned();
}

std::vector<int64_t> Store::open_streams() const {
  std::vector<int64_t> streams = streams_.all();
  std::erase_if(streams, [&](int64_t stream) {
    return latest_of(stream) == kNoRecord || !episodes_[latest_of(stream)].open();
  });
  std::ranges::sort(streams, {},
                    [&](int64_t stream) { return episodes_[latest_of(stream)].serial; });
  return streams;
}

void Store::truncate(uint32_t record) {
  Episode& episode = episodes_.edit(record);
  ++state_.cuts;
  if (episode.held == 0) {
    episodes_.wake(record);
    return forget(record);
  }
  episode.end = End::Truncated;
  set_link(episode.last_id, static_cast<int32_t>(End::Truncated));
  state_.whole_episodes += episode.whole();
}

void Store::evict_oldest() {
  const Head& oldest = head(state_.first_id);
  Episode& episode = episodes_.edit(oldest.episode);
  for (size_t field : layout_.indirect) {
    codec_.release(reference(layout_.fields[field], slot_of(state_.first_id)));
  }
  state_.whole_episodes -= !episode.open() && episode.whole();
  episode.oldest_id += oldest.link;
  if (++state_.first_id == state_.lap_start + capacity_) state_.lap_start = state_.first_id;
  if (--episode.held > 0) return;
  if (!episode.open()) return forget(oldest.episode);
  if (const uint32_t excess = episodes_.put_to_sleep(oldest.episode); excess != kNoRecord) {
    episodes_.wake(excess);
    forget(excess);
  }
}

void Store::forget(uint32_t record) {
  const int64_t stream = episodes_[record].stream;
  if (streams_.find(stream) == record) streams_.erase(stream);
  episodes_.release(record);
}

void Store::clear() {
  state_.first_id = state_.next_id;
  state_.lap_start = state_.first_id - state_.first_id % capacity_;
  state_.whole_episodes = 0;
  episodes_.clear();
  streams_.clear();
  codec_.blobs.clear();
  commit();
}

void Store::reset() {
  state_.next_id = state_.next_serial = 0;
  ++state_.history;
  clear();
}

void Store::skip_to(int64_t first_id, int64_t next_serial) {
  require(first_id >= 0 && first_id < int64_t{1} << kIdBits && next_serial >= 0 &&
              next_serial < int64_t{1} << kIdBits,
          "an id is out of range");
  while (size() > 0) evict_oldest(), commit();
  state_.first_id = state_.next_id = first_id;
  state_.lap_start = first_id - first_id % capacity_;
  state_.next_serial = next_serial;
  ++state_.history;
  commit();
}

size_t Store::bytes() const {
  return static_cast<size_t>(std::min(state_.written, capacity_)) * layout_.step_bytes +
         episodes_.bytes() + codec_.blobs.bytes();
}

void Store::require_held(std::span<const int64_t> ids, bool allow_padding) const {
  uint64_t signs = 0;  // a sign bit stays set if any id is out of range; this loop vectorises
  const auto first = static_cast<uint64_t>(state_.first_id),
             last = static_cast<uint64_t>(state_.next_id - 1);
  for (uint64_t id : ids) signs |= (id - first) | (last - id) | id;
  if (signs >> 63 == 0) return;
  for (int64_t id : ids) {
    if (!holds(id) && !(allow_padding && id == kPadding)) throw_unknown(*this, id);
  }
}

void Store::require_issued(std::span<const int64_t> ids) const {
  for (int64_t id : ids) {
    if (id < 0 || id >= state_.next_id) throw_unknown(*this, id);
  }
}

}  // namespace replaybank
