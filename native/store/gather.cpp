#include "store/gather.h"

#include <algorithm>
#include <cstring>

#include "bytes.h"
#include "errors.h"

namespace replaybank {
namespace {

constexpr size_t kBlockRows = 16;

// The part of a row that the outputs read.
struct Reach {
  size_t begin = SIZE_MAX, end = 0;

  bool empty() const { return end == 0; }
  void include(size_t offset, size_t bytes) {
    begin = std::min(begin, offset);
    end = std::max(end, offset + bytes);
  }
};

// Where some steps are. A row is null for padding, and for a successor that does not exist.
struct Places {
  const std::byte* rows[kBlockRows];
  size_t slots[kBlockRows];
};

// Rows go through three stages, a block at a time, so that memory is asked for well before it is
// read: find the steps, find their successors, copy.
struct Block {
  size_t begin = 0, count = 0;
  Places first, own_last, successor;
  const Places* last;
};

class Gatherer {
 public:
  // `single` says that each row's first and last step are the same.
  Gatherer(const Store& store, std::span<const Output> outputs, bool single)
      : store_(store),
        outputs_(outputs),
        head_offset_(store.layout().head_offset),
        single_(single) {
    const Layout& layout = store.layout();
    for (const Output& output : outputs) {
      const bool of_successor =
          output.source == Source::NextObs || output.source == Source::NextValue;
      needs_successors_ |= of_successor;
      if (output.source != Source::Value) {
        (single || output.source < Source::NextObs ? first_ : last_)
            .include(head_offset_, sizeof(Head));
      }
      if (output.source != Source::Value && !of_successor) continue;
      const Field& field = layout.fields[output.field];
      has_indirect_ |= field.indirect();
      if (layout.in_row(field) && !field.indirect())
        (of_successor ? next_ : first_).include(field.offset, field.bytes);
    }
  }

  void find_steps(Block& block, const int64_t* firsts, const int64_t* lasts) const {
    find(firsts + block.begin, block.count, first_, block.first);
    if (!single_) find(lasts + block.begin, block.count, last_, block.own_last);
    block.last = single_ ? &block.first : &block.own_last;
  }

  void find_successors(Block& block, const int64_t* lasts) const {
    if (!needs_successors_) return;
    int64_t ids[kBlockRows];
    for (size_t i = 0; i < block.count; ++i) {
      const int32_t link = block.last->rows[i] ? head(block.last->rows[i]).link : 0;
      ids[i] = link > 0 ? lasts[block.begin + i] + link : kPadding;
    }
    find(ids, block.count, next_, block.successor);
  }

  void copy(const Block& block) const {
    for (const Output& output : outputs_) copy(block, output);
    // Row by row, since a row's outputs share most of their frames.
    for (size_t i = 0; has_indirect_ && i < block.count; ++i) {
      for (const Output& output : outputs_) unpack(block, i, output);
    }
  }

 private:
  const Head& head(const std::byte* row) const {
    return *reinterpret_cast<const Head*>(row + head_offset_);
  }

  void find(const int64_t* __restrict ids, size_t count, const Reach reach,
            Places& __restrict places) const {
    for (size_t i = 0; i < count; ++i) {
      places.rows[i] = nullptr;
      if (ids[i] == kPadding) continue;
      places.rows[i] = store_.row(places.slots[i] = store_.slot_of(ids[i]));
      if (!reach.empty()) prefetch(places.rows[i] + reach.begin, reach.end - reach.begin);
    }
  }

  void copy(const Block& block, const Output& output) const {
    const Episodes& episodes = store_.episodes();
    auto from_first = [&](auto read) { fill(block, block.first, output.data, read); };
    auto from_last = [&](auto read) { fill(block, *block.last, output.data, read); };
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
        return from_first(
            [&](const Head& head) { return store_.stream_of(episodes[head.episode]); });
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
  void fill(const Block& block, const Places& places, std::byte* data, Read read) const {
    using T = decltype(read(Head{}));
    T* __restrict out = reinterpret_cast<T*>(data) + block.begin;
    for (size_t i = 0; i < block.count; ++i)
      out[i] = places.rows[i] ? read(head(places.rows[i])) : T{};
  }

  void copy_values(const Block& block, const Places& places, const Output& output) const {
    const Field field = store_.layout().fields[output.field];
    const std::byte* column = store_.value(field, 0);
    std::byte* start = output.data + block.begin * field.bytes;
    with_copier(field.bytes,
                [=, &places, count = block.count, direct = !field.indirect()](auto copy) {
                  for (size_t i = 0; i < count; ++i) {
                    if (!places.rows[i]) [[unlikely]] {
                      std::memset(start + i * field.bytes, 0, field.bytes);
                    } else if (direct) {
                      copy(start + i * field.bytes, column + places.slots[i] * field.stride);
                    }
                  }
                });
  }

  void unpack(const Block& block, size_t i, const Output& output) const {
    const bool of_successor =
        output.source == Source::NextObs || output.source == Source::NextValue;
    if (output.source != Source::Value && !of_successor) return;
    const Places& places = of_successor ? block.successor : block.first;
    const Field& field = store_.layout().fields[output.field];
    if (!field.indirect() || !places.rows[i]) return;
    store_.unpack(field, store_.id_at(places.slots[i]),
                  output.data + (block.begin + i) * field.bytes);
  }

  void copy_tails(const Block& block, const Output& output) const {
    const Field& field = store_.layout().fields[output.field];
    for (size_t i = 0; i < block.count; ++i) {
      if (block.successor.rows[i] || !block.last->rows[i]) continue;
      const std::byte* tail = store_.episodes().tail(head(block.last->rows[i]).episode);
      copy_bytes(output.data + (block.begin + i) * field.bytes, tail + field.tail_offset,
                 field.bytes);
    }
  }

  const Store& store_;
  std::span<const Output> outputs_;
  size_t head_offset_;
  bool single_, needs_successors_ = false, has_indirect_ = false;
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
  const Gatherer gatherer(store, outputs, firsts.data() == lasts.data());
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
