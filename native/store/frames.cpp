// The store's stacked and compressed fields, whose slots hold references to blobs.
//
// A step keeps only the oldest frame of its stack. The others are the oldest frames of its
// successors, or lie in the episode's tail. So reading only ever looks forwards, and neither an
// episode's start nor the eviction edge is a special case. A step whose next_obs is not a shift of
// its obs keeps its whole stack, at which those walks stop.
#include <vector>

#include "bytes.h"
#include "store/store.h"

namespace replaybank {

constexpr size_t kUsualFrames = 16;

REPLAYBANK_NOINLINE Reference Store::pack(size_t number, const Episode& episode, const Steps& steps,
                                          size_t i) {
  const Field& field = layout_.fields[number];
  const Stack& stack = field.stack;
  const std::byte* value = steps.values[number] + i * field.bytes;
  if (number < layout_.obs_count && is_next_unknown(steps.end(i)))
    return {};  // the tail repeats it
  if (stack.frames > 1) {
    const bool shifts = stack.is_shift(value, steps.next_obs[number] + i * field.bytes);
    const int64_t previous_id = episode.length > 0 ? episode.last_id : id_before_episode_;
    warnings.note_stack(number, shifts, state_.next_id, previous_id);
    if (!shifts) {
      Reference whole = codec_.pack(value, field.bytes, field.compressed, {});
      whole.whole = true;
      return whole;
    }
  }
  const size_t bytes = stack.frame_bytes();
  const std::byte* frame = stack.oldest(value, frame_scratch_.data());
  Reference earlier = episode.held > 0 ? reference(field, slot_of(episode.last_id)) : Reference{};
  if (earlier.whole) earlier = {};
  // An episode's first stack is padded by repeating a frame.
  if (earlier.present && episode.length < static_cast<int64_t>(stack.frames) &&
      same_bytes(codec_.unpack(earlier, bytes), frame, bytes)) {
    return codec_.share(earlier);
  }
  return codec_.pack(frame, bytes, field.compressed, earlier);
}

void Store::unpack(const Field& field, int64_t id, std::byte* to) const {
  const Stack& stack = field.stack;
  const std::byte* rest = nullptr;  // a stack that starts with the frames still missing
  size_t found = 0;
  FrameView few[kUsualFrames];
  std::vector<FrameView> many(stack.frames > kUsualFrames ? stack.frames : 0);
  FrameView* views = many.empty() ? few : many.data();
  while (!rest && found < stack.frames) {
    const Head& step = head(id);
    const Reference stored = reference(field, slot_of(id));
    if (stored.present && stored.whole) {
      rest = codec_.unpack(stored, field.bytes);
      break;
    }
    if (stored.present) views[found++] = stack.alone(codec_.unpack(stored, stack.frame_bytes()));
    if (!step.has_successor()) rest = episodes_.tail(step.episode) + field.tail_offset;
    id += step.link;
  }
  if (found == 0) return copy_bytes(to, rest, field.bytes);
  for (size_t frame = found; frame < stack.frames; ++frame) {
    views[frame] = stack.within(rest, frame - found);
  }
  stack.assemble({views, stack.frames}, to);
}

}  // namespace replaybank
