#include "store/gather.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <future>
#include <vector>

#include "bytes.h"
#include "errors.h"

namespace replaybank {
namespace {

constexpr size_t kBlockRows = 256;
constexpr size_t kAhead = 16;  // rows between asking for memory and reading it
constexpr size_t kNoSlot = SIZE_MAX;
constexpr size_t kBytesWorthTwoThreads = size_t{4} << 20;

// The part of a row that the outputs read.
struct Reach {
  size_t begin = SIZE_MAX, end = 0;

  void include(size_t offset, size_t bytes) {
    begin = std::min(begin, offset);
    end = std::max(end, offset + bytes);
  }
  void ask(const std::byte* row) const {
    if (end > 0) prefetch(row + begin, end - begin);
  }
};

// An output that holds a field's values.
struct Values {
  std::byte* data;
  const size_t* places;
  const Field* field;
  const size_t* slots;  // of the block's first steps, or of its last steps' successors
  bool has_tail;        // which stands in for a successor that does not exist
};

// Rows go through three stages, so that memory is asked for well before it is read: find the
// steps, read their heads and find their successors, copy. The stages take turns, a group of rows
// at a time. The scalars are filled in from the heads afterwards.
class Gatherer {
 public:
  Gatherer(const Store& store, std::span<const Output> outputs, const int64_t* firsts,
           const int64_t* lasts)
      : store_(store), outputs_(outputs), firsts_(firsts), lasts_(lasts) {
    const Layout& layout = store.layout();
    first_.include(layout.head_offset, sizeof(Head));
    if (firsts != lasts) last_.include(layout.head_offset, sizeof(Head));
    direct_.reserve(outputs.size());
    for (const Output& output : outputs) {
      const bool of_next =
          output.quantity == Quantity::NextObs || output.quantity == Quantity::NextValue;
      if (output.quantity != Quantity::Value && !of_next) continue;
      const Field& field = layout.fields[output.field];
      (field.indirect() || output.places ? by_row_ : direct_)
          .push_back({output.data, output.places, &field, of_next ? next_slots_ : first_slots_,
                      output.quantity == Quantity::NextObs});
      if (layout.in_row(field) && !field.indirect()) {
        (of_next ? next_ : first_).include(field.offset, field.bytes);
      }
    }
  }

  // Small groups keep the memory busy while rows are copied; large ones cost fewer instructions.
  template <size_t kGroup>
  void run(size_t total) {
    for (base_ = 0; base_ < total; base_ += kBlockRows) {
      const size_t count = std::min(kBlockRows, total - base_);
      auto end = [=](size_t begin) { return std::min(begin + kGroup, count); };
      for (size_t at = 0; at < count + 2 * kAhead; at += kGroup) {
        if (at < count) find(at, end(at));
        if (const size_t i = at - kAhead; i < count) read_heads(i, end(i));
        if (const size_t i = at - 2 * kAhead; i < count) copy(i, end(i));
      }
      // Row by row, since a row's outputs share most of their frames.
      for (size_t i = 0; !by_row_.empty() && i < count; ++i) copy_row(i);
      for (const Output& output : outputs_) fill_scalar(output, count);
    }
  }

 private:
  REPLAYBANK_INLINE void find(size_t begin, size_t end) {
    const Store::Rows rows = store_.rows();
    const Reach first = first_, last = last_;
    const int64_t *firsts = firsts_ + base_, *lasts = lasts_ + base_;
    for (size_t i = begin; i < end; ++i) {
      first_slots_[i] = kNoSlot;
      if (firsts[i] == kPadding || lasts[i] == kPadding) continue;
      first.ask(rows.at(first_slots_[i] = rows.slot_of(firsts[i])));
      if (firsts != lasts) last.ask(rows.at(rows.slot_of(lasts[i])));
    }
  }

  REPLAYBANK_INLINE void read_heads(size_t begin, size_t end) {
    const Store::Rows rows = store_.rows();
    const Reach next = next_;
    const int64_t* lasts = lasts_ + base_;
    for (size_t i = begin; i < end; ++i) {
      next_slots_[i] = kNoSlot;
      if (first_slots_[i] == kNoSlot) [[unlikely]] {
        first_heads_[i] = last_heads_[i] = {0, 0, kNoRecord, 0};
        continue;
      }
      first_heads_[i] = rows.head_at(first_slots_[i]);
      const Head last = last_heads_[i] = rows.head(lasts[i]);
      if (!last.has_successor()) continue;
      next_slots_[i] = rows.slot_of(lasts[i] + last.link);
      if (next_slots_[i] != first_slots_[i + 1]) next.ask(rows.at(next_slots_[i]));
    }
  }

  REPLAYBANK_INLINE void copy(size_t begin, size_t end) const {
    for (const Values& values : direct_) {
      const size_t bytes = values.field->bytes, stride = values.field->stride,
                   *slots = values.slots;
      const std::byte* column = store_.value(*values.field, 0);
      std::byte* to = values.data + base_ * bytes;
      with_copier(bytes, [&](auto copy) {
        for (size_t i = begin; i < end; ++i) {
          if (slots[i] == kNoSlot) [[unlikely]] {
            fill_absent(values, i);
          } else {
            copy(to + i * bytes, column + slots[i] * stride);
          }
        }
      });
    }
  }

  void copy_row(size_t i) const {
    for (const Values& values : by_row_) {
      const Field& field = *values.field;
      if (values.slots[i] == kNoSlot) {
        fill_absent(values, i);
      } else if (field.indirect()) {
        store_.unpack(field, store_.id_at(values.slots[i]), place(values, i));
      } else {
        std::memcpy(place(values, i), store_.value(field, values.slots[i]), field.bytes);
      }
    }
  }

  REPLAYBANK_NOINLINE void fill_absent(const Values& values, size_t i) const {
    const Field& field = *values.field;
    if (const uint32_t record = last_heads_[i].episode; values.has_tail && record != kNoRecord) {
      std::memcpy(place(values, i), store_.episodes().tail(record) + field.tail_offset,
                  field.bytes);
    } else {
      std::memset(place(values, i), 0, field.bytes);
    }
  }

  std::byte* place(const Values& values, size_t i) const {
    return values.data +
           (values.places ? values.places[base_ + i] : base_ + i) * values.field->bytes;
  }

  void fill_scalar(const Output& output, size_t count) const {
    auto fill = [&, count](const Head* __restrict heads, auto read) {
      using T = decltype(read(Head{}));
      T* __restrict out = reinterpret_cast<T*>(output.data) + base_;
      for (size_t i = 0; i < count; ++i) out[i] = read(heads[i]);
    };
    auto of_episode = [&](auto read) {
      fill(first_heads_, [&](const Head& head) -> int64_t {
        return head.episode == kNoRecord ? 0 : read(store_.episodes()[head.episode], head);
      });
    };
    switch (output.quantity) {
      case Quantity::Reward:
        return fill(first_heads_, [](Head head) { return head.reward; });
      case Quantity::Time:
        return of_episode([](const Episode& episode, Head head) { return episode.time_of(head); });
      case Quantity::Episode:
        return of_episode([](const Episode& episode, Head) { return episode.serial; });
      case Quantity::Stream:
        return of_episode([&](const Episode& episode, Head) { return store_.stream_of(episode); });
      case Quantity::EpisodeStart:
        return of_episode([](const Episode& episode, Head) { return episode.oldest_id; });
      case Quantity::EpisodeLength:
        return of_episode([](const Episode& episode, Head) { return episode.length; });
      case Quantity::EpisodeLast:
        return of_episode([](const Episode& episode, Head) { return episode.last_id; });
      case Quantity::Record:
        return of_episode([](const Episode&, Head head) { return int64_t{head.episode}; });
      case Quantity::Terminated:
        return fill(last_heads_, [](Head head) { return is_terminated(head.end()); });
      case Quantity::Truncated:
        return fill(last_heads_, [](Head head) { return is_truncated(head.end()); });
      case Quantity::NextKnown:
        return fill(last_heads_, [](Head head) {
          return head.episode != kNoRecord && !is_next_unknown(head.end());
        });
      default:
        return;
    }
  }

  const Store& store_;
  std::span<const Output> outputs_;
  const int64_t *firsts_, *lasts_;
  Reach first_, last_, next_;
  std::vector<Values> direct_, by_row_;

  // The block of rows from base_. A head's record is kNoRecord for padding.
  size_t base_ = 0;
  size_t first_slots_[kBlockRows + 1] = {}, next_slots_[kBlockRows];
  Head first_heads_[kBlockRows], last_heads_[kBlockRows];
};

// One field's own values, such as a chunk's actions, need neither heads nor successors.
void gather_values(const Store& store, const Output& output, std::span<const int64_t> ids,
                   bool walked) {
  const Store::Rows rows = store.rows();
  const Field reward{
      sizeof(float), rows.head_offset + offsetof(Head, reward), rows.row_bytes, 0, {}};
  const Field& field =
      output.quantity == Quantity::Reward ? reward : store.layout().fields[output.field];
  const size_t bytes = field.bytes, stride = field.stride;
  const std::byte* column = store.value(field, 0);
  with_copier(bytes, [=](auto copy) {
    std::byte* to = output.data;
    const size_t asks = walked || ids.size() < kAhead ? 0 : ids.size() - kAhead;
    for (size_t i = 0; i < ids.size(); ++i) {
      if (i < asks && ids[i + kAhead] != kPadding) {
        prefetch(column + rows.slot_of(ids[i + kAhead]) * stride, bytes);
      }
      if (const int64_t id = ids[i]; id == kPadding) [[unlikely]] {
        std::memset(to, 0, bytes);
      } else {
        copy(to, column + rows.slot_of(id) * stride);
      }
      to += bytes;
    }
  });
}

}  // namespace

size_t output_bytes(const Layout& layout, Quantity quantity, size_t field) {
  switch (quantity) {
    case Quantity::NextObs:
      require(field < layout.obs_count, "no such observation field");
      return layout.fields[field].bytes;
    case Quantity::Value:
    case Quantity::NextValue:
      require(field < layout.fields.size(), "no such field");
      return layout.fields[field].bytes;
    case Quantity::Reward:
      return sizeof(float);
    case Quantity::Terminated:
    case Quantity::Truncated:
    case Quantity::NextKnown:
      return sizeof(bool);
    default:
      return sizeof(int64_t);
  }
}

void gather(const Store& store, std::span<const Output> outputs, std::span<const int64_t> firsts,
            std::span<const int64_t> lasts) {
  // The steps of windows have just been walked, and so are mostly in the cache.
  const bool walked =
      firsts.data() != lasts.data() || (firsts.size() > 1 && firsts[0] != kPadding &&
                                        firsts[1] == firsts[0] + store.head(firsts[0]).link);
  const auto is_plain_value = [&](const Output& output) {
    if (output.quantity == Quantity::Reward) return true;
    return output.quantity == Quantity::Value && !output.places &&
           !store.layout().fields[output.field].indirect();
  };
  if (firsts.data() == lasts.data() && std::ranges::all_of(outputs, is_plain_value)) {
    for (const Output& output : outputs) gather_values(store, output, firsts, walked);
    return;
  }
  Gatherer gatherer(store, outputs, firsts.data(), lasts.data());
  walked ? gatherer.run<16>(firsts.size()) : gatherer.run<4>(firsts.size());
}

bool is_worth_two_threads(const Layout& layout, size_t bytes) {
  if (bytes < kBytesWorthTwoThreads) return false;
  const char* threads = std::getenv("OMP_NUM_THREADS");
  return !(threads && std::strcmp(threads, "1") == 0) && usable_processors() > 1 &&
         std::ranges::none_of(layout.fields, &Field::compressed);
}

// The thread lives for this call only, so none is left for a fork to lose.
void parallel_gather(const Store& store, std::span<const Output> outputs,
                     std::span<const int64_t> firsts, std::span<const int64_t> lasts) {
  const size_t half = firsts.size() / 2;
  std::vector<Output> later(outputs.begin(), outputs.end());
  for (Output& to : later) {
    if (to.places) {
      to.places += half;
    } else {
      to.data += half * output_bytes(store.layout(), to.quantity, to.field);
    }
  }
  // If the system has no thread to give, the default policy leaves the work to get().
  std::future<void> second =
      std::async([&] { gather(store, later, firsts.subspan(half), lasts.subspan(half)); });
  gather(store, outputs, firsts.first(half), lasts.first(half));
  second.get();
}

}  // namespace replaybank
