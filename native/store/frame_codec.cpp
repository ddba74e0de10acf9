#include "store/frame_codec.h"

#include <algorithm>
#include <cstring>

namespace replaybank {
namespace {

constexpr uint32_t kKeyPeriod = 16;

const char* chars(const std::byte* bytes) { return reinterpret_cast<const char*>(bytes); }

}  // namespace

FrameCodec::FrameCodec(Blobs blobs, Compressor compressor, size_t largest_value,
                       size_t cached_values)
    : blobs(std::move(blobs)), compressor_(compressor), largest_value_(largest_value) {
  if (!compressor.compress) return;
  difference_.grow(largest_value);
  compressed_.grow(largest_value);
  cache_bytes_.grow(largest_value * cached_values);
  cache_.resize(cached_values);
}

// Against a noisy or changed image a difference is no smaller, and is not used.
bool FrameCodec::take_difference(const std::byte* value, size_t bytes, Reference key) {
  const std::byte* base = unpack(key, bytes);
  std::byte* __restrict difference = difference_.data();
  uint32_t zeros = 0;
  for (size_t i = 0; i < bytes; ++i) zeros += (difference[i] = value[i] ^ base[i]) == std::byte{0};
  return zeros > bytes / 2;
}

Reference FrameCodec::pack(const std::byte* value, size_t bytes, bool compress, Reference earlier) {
  BlobHeader made{};
  if (compress && earlier.present) {
    const bool is_key = !earlier.compressed || header(earlier).age == 0;
    made.age = is_key ? 1 : header(earlier).age + 1;
    made.key = is_key ? earlier : header(earlier).key;
    if (made.age >= kKeyPeriod || !take_difference(value, bytes, made.key)) made = {};
  }
  if (compress) {
    const std::byte* source = made.age > 0 ? difference_.data() : value;
    const int size = static_cast<int>(bytes), room = size - static_cast<int>(sizeof made);
    made.bytes =
        std::max(0, compressor_.compress(chars(source), compressed_.as<char>(), size, room));
  }
  Reference reference{};
  reference.present = true;
  reference.compressed = made.bytes > 0;
  reference.offset = blobs.add(reference.compressed ? sizeof made + made.bytes : bytes);
  std::byte* to = blobs.at(reference.offset);
  if (!reference.compressed) {
    std::memcpy(to, value, bytes);
    return reference;
  }
  std::memcpy(to, &made, sizeof made);
  std::memcpy(to + sizeof made, compressed_.data(), made.bytes);
  if (made.age > 0) blobs.retain(made.key.offset);
  for (Cached& entry : cache_) {
    if (entry.offset == reference.offset) entry = {};  // of a blob that used to lie here
  }
  return reference;
}

Reference FrameCodec::share(Reference reference) {
  blobs.retain(reference.offset);
  if (reference.compressed && header(reference).age > 0) blobs.retain(header(reference).key.offset);
  return reference;
}

void FrameCodec::release(Reference reference) {
  if (!reference.present) return;
  if (reference.compressed && header(reference).age > 0)
    blobs.release(header(reference).key.offset);
  blobs.release(reference.offset);
}

void FrameCodec::resume(const Blobs::State& committed) {
  blobs.resume(committed);
  std::ranges::fill(cache_, Cached{});
}

const std::byte* FrameCodec::unpack(Reference reference, size_t bytes) const {
  if (!reference.compressed) return blobs.at(reference.offset);
  auto place_of = [&](auto entry) {
    entry->used = ++clock_;
    return cache_bytes_.data() + (entry - cache_.begin()) * largest_value_;
  };
  const size_t offset = reference.offset;
  if (auto entry = std::ranges::find(cache_, offset, &Cached::offset); entry != cache_.end()) {
    return place_of(entry);
  }
  const BlobHeader& stored = header(reference);
  const std::byte* key = stored.age > 0 ? unpack(stored.key, bytes) : nullptr;
  const auto oldest = std::ranges::min_element(cache_, {}, &Cached::used);
  oldest->offset = offset;
  std::byte* __restrict value = place_of(oldest);
  compressor_.decompress(chars(blobs.at(offset + sizeof stored)), reinterpret_cast<char*>(value),
                         static_cast<int>(stored.bytes), static_cast<int>(bytes));
  for (size_t i = 0; key && i < bytes; ++i) value[i] ^= key[i];
  return value;
}

}  // namespace replaybank
