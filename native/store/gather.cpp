#include "store/gather.h"

#include <algorithm>
#include <cstring>

#include "bytes.h"
#include "errors.h"

namespace replaybank {
namespace {

constexpr size_t kBlockRows = 16;
constexpr size_t kNoSlot = SIZE_MAX;

// The part of a row that the outputs read.
struct Reach {
  size_t begin = SIZE_MAX, end = 0;

  void include(size_t offset, size_t bytes) {
    begin = std::min(begin, offset);
    end = std::max(end, offset + bytes);
  }
  void fetch(const std::byte* row) const {
    if (begin < end) prefetch(row + begin, end - begin);
  }
};

// Rows go through three stages, a block at a time, so that memory is asked for well before it is
// read: find the steps, find their successors, copy.
struct Block {
  size_t begin = 0, count = 0;
  size_t first[kBlockRows], last[kBlockRows], successor[kBlockRows];
};

class Gatherer {
 public:
  Gatherer(const Store& store, std::span<const Output> outputs) : store_(store), outputs_(outputs) {
    const Layout& layout = store.layout();
    for (const Output& output : outputs) {
      const bool of_successor =
          output.source == Source::NextObs || output.source == Source::NextValue;
      if (output.source != Source::Value) {
        (output.source < Source::NextObs ? first_ : last_)
            .include(layout.head_offset, sizeof(Head));
      }
      if (output.source != Source::Value && !of_successor) continue;
      const Field& field = layout.fields[output.field];
      if (layout.in_row(field)) (of_successor ? next_ : first_).include(field.offset, field.bytes);
    }
  }

  void find_steps(Block& block, const int64_t* firsts, const int64_t* lasts) const {
    for (size_t i = 0; i < block.count; ++i) {
      block.first[i] = slot_and_fetch(firsts[block.begin + i], first_);
      block.last[i] = slot_and_fetch(lasts[block.begin + i], last_);
    }
  }

  void find_successors(Block& block, const int64_t* lasts) const {
    if (last_.end == 0) return;
    for (size_t i = 0; i < block.count; ++i) {
      const int32_t link = block.last[i] == kNoSlot ? 0 : store_.head_at(block.last[i]).link;
      block.successor[i] =
          link > 0 ? slot_and_fetch(lasts[block.begin + i] + link, next_) : kNoSlot;
    }
  }

  void copy(const Block& block) const {
    for (const Output& output : outputs_) copy(block, output);
  }

 private:
  size_t slot_and_fetch(int64_t id, const Reach& reach) const {
    if (id == kPadding) return kNoSlot;
    const size_t slot = store_.slot_of(id);
    reach.fetch(store_.row(slot));
    return slot;
  }

  void copy(const Block& block, const Output& output) const {
    const Episodes& episodes = store_.episodes();
    auto from_first = [&](auto read) { fill(block, block.first, output.data, read); };
    auto from_last = [&](auto read) { fill(block, block.last, output.data, read); };
    switch (output.source) {
      case Source::Value:
        return copy_values(block, block.first, output);
      case Source::NextValue:
        return copy_values(block, block.successor, output);
      case Source::NextObs:
        copy_values(block, block.successor, output);
        return copy_tails(block, output);
      case Source::Reward:
        return from_first([](const Head& head) { return head.reward; });
      case Source::Time:
        return from_first([&](const Head& head) { return episodes[head.episode].time_of(head); });
      case Source::Episode:
        return from_first([&](const Head& head) { return episodes[head.episode].serial; });
      case Source::Stream:
        return from_first([&](const Head& head) { return episodes[head.episode].stream; });
      case Source::EpisodeStart:
        return from_first([&](const Head& head) { return episodes[head.episode].oldest_id; });
      case Source::EpisodeLength:
        return from_first([&](const Head& head) { return episodes[head.episode].length; });
      case Source::Terminated:
        return from_last([](const Head& head) { return is_terminated(head.end()); });
      case Source::Truncated:
        return from_last([](const Head& head) { return is_truncated(head.end()); });
      case Source::NextKnown:
        return from_last([](const Head& head) { return !is_blind(head.end()); });
    }
  }

  template <class Read>
  void fill(const Block& block, const size_t* slots, std::byte* data, Read read) const {
    using T = decltype(read(Head{}));
    T* out = reinterpret_cast<T*>(data) + block.begin;
    for (size_t i = 0; i < block.count; ++i) {
      out[i] = slots[i] == kNoSlot ? T{} : read(store_.head_at(slots[i]));
    }
  }

  void copy_values(const Block& block, const size_t* slots, const Output& output) const {
    const Field field = store_.layout().fields[output.field];
    const std::byte* column = store_.value(field, 0);
    std::byte* start = output.data + block.begin * field.bytes;
    with_copier(field.bytes, [=, count = block.count](auto copy) {
      for (size_t i = 0; i < count; ++i) {
        if (slots[i] == kNoSlot) [[unlikely]] {
          std::memset(start + i * field.bytes, 0, field.bytes);
        } else {
          copy(start + i * field.bytes, column + slots[i] * field.stride);
        }
      }
    });
  }

  void copy_tails(const Block& block, const Output& output) const {
    const Field& field = store_.layout().fields[output.field];
    for (size_t i = 0; i < block.count; ++i) {
      if (block.successor[i] != kNoSlot || block.last[i] == kNoSlot) continue;
      const std::byte* tail = store_.episodes().tail(store_.head_at(block.last[i]).episode);
      copy_bytes(output.data + (block.begin + i) * field.bytes, tail + field.tail_offset,
                 field.bytes);
    }
  }

  const Store& store_;
  std::span<const Output> outputs_;
  Reach first_, last_, next_;
};

}  // namespace

size_t output_bytes(const Layout& layout, Source source, size_t field) {
  switch (source) {
    case Source::NextObs:
      require(field < layout.obs_count, "no such observation field");
      return layout.fields[field].bytes;
    case Source::Value:
    case Source::NextValue:
      require(field < layout.fields.size(), "no such field");
      return layout.fields[field].bytes;
    case Source::Reward:
      return sizeof(float);
    case Source::Terminated:
    case Source::Truncated:
    case Source::NextKnown:
      return sizeof(bool);
    default:
      return sizeof(int64_t);
  }
}

void gather(const Store& store, std::span<const Output> outputs, std::span<const int64_t> firsts,
            std::span<const int64_t> lasts) {
  const Gatherer gatherer(store, outputs);
  const size_t block_count = (firsts.size() + kBlockRows - 1) / kBlockRows;
  Block blocks[3];
  for (size_t b = 0; b < block_count + 2; ++b) {
    if (b < block_count) {
      Block& block = blocks[b % 3];
      block.begin = b * kBlockRows;
      block.count = std::min(kBlockRows, firsts.size() - block.begin);
      gatherer.find_steps(block, firsts.data(), lasts.data());
    }
    if (b >= 1 && b <= block_count) gatherer.find_successors(blocks[(b - 1) % 3], lasts.data());
    if (b >= 2) gatherer.copy(blocks[(b - 2) % 3]);
  }
}

}  // namespace replaybank
