// A block is a series of literals, each but the last followed by a match: a run that repeats
// earlier bytes. One byte leads each pair, with four bits for either length.
#include "platform/lz4.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace replaybank {
namespace {

constexpr ptrdiff_t kLeastMatch = 4, kFarthest = 65535;
constexpr ptrdiff_t kLong = 15;  // a length that goes on in further bytes
// The format has no match start within 12 bytes of the end, or stop within 5.
constexpr ptrdiff_t kNoStart = 12, kNoMatch = 5;
constexpr int kHashBits = 12;

template <class Word>
Word word_at(const char* at) {
  Word word;
  std::memcpy(&word, at, sizeof word);
  return word;
}

char* put_length(char* out, ptrdiff_t length) {
  for (length -= kLong; length >= 0; length -= 255) {
    *out++ = static_cast<char>(std::min<ptrdiff_t>(length, 255));
  }
  return out;
}

ptrdiff_t take_length(const char*& in, const char* end, ptrdiff_t length) {
  for (bool more = length == kLong; more && in < end; more = *in++ == '\xff') {
    length += static_cast<uint8_t>(*in);
  }
  return length;
}

ptrdiff_t common_length(const char* a, const char* b, ptrdiff_t most) {
  ptrdiff_t same = 0;
  while (same + 8 <= most && word_at<uint64_t>(a + same) == word_at<uint64_t>(b + same)) same += 8;
  while (same < most && a[same] == b[same]) ++same;
  return same;
}

}  // namespace

int lz4_compress(const char* from, char* to, int bytes, int room) {
  char* out = to;
  ptrdiff_t done = 0;
  // Writes the literals before `at`, and the match there if it has a length.
  const auto put = [&](ptrdiff_t at, ptrdiff_t distance, ptrdiff_t length) {
    const ptrdiff_t literals = at - done, extra = length > 0 ? length - kLeastMatch : 0;
    if (literals + (literals + extra) / 255 + 5 > room - (out - to)) return false;
    *out++ = static_cast<char>(std::min(literals, kLong) << 4 | std::min(extra, kLong));
    out = std::copy_n(from + done, literals, put_length(out, literals));
    done = at + length;
    if (length == 0) return true;
    *out++ = static_cast<char>(distance), *out++ = static_cast<char>(distance >> 8);
    out = put_length(out, extra);
    return true;
  };
  int32_t last_seen[1 << kHashBits] = {};  // where four bytes with each hash were
  for (ptrdiff_t at = 1; at + kNoStart <= bytes;) {
    const auto word = word_at<uint32_t>(from + at);
    int32_t& seen = last_seen[word * 0x9E3779B1u >> (32 - kHashBits)];
    const ptrdiff_t distance = at - seen;
    seen = static_cast<int32_t>(at);
    if (distance > kFarthest || word_at<uint32_t>(from + at - distance) != word) {
      at += 1 + (at - done) / 64;  // ever faster through noise
      continue;
    }
    const ptrdiff_t length = common_length(from + at, from + at - distance, bytes - kNoMatch - at);
    if (!put(at, distance, length)) return 0;
    at = done;
  }
  return put(bytes, 0, 0) ? static_cast<int>(out - to) : 0;
}

int lz4_decompress(const char* from, char* to, int bytes, int room) {
  const char *in = from, *end = from + bytes;
  for (char* out = to; in < end;) {
    const auto lead = static_cast<uint8_t>(*in++);
    const ptrdiff_t literals = take_length(in, end, lead >> 4);
    if (literals > end - in || literals > room - (out - to)) break;
    out = std::copy_n(in, literals, out);
    in += literals;
    if (in == end) return static_cast<int>(out - to);
    if (end - in < 2) break;
    const ptrdiff_t distance = static_cast<uint8_t>(in[0]) | static_cast<uint8_t>(in[1]) << 8;
    in += 2;
    const ptrdiff_t length = kLeastMatch + take_length(in, end, lead & kLong);
    if (distance == 0 || distance > out - to || length > room - (out - to)) break;
    // A match may overlap itself. Each copy then doubles what the next can take.
    for (const char *match = out - distance, *stop = out + length; out < stop;) {
      out = std::copy_n(match, std::min(out - match, stop - out), out);
    }
  }
  return -1;
}

}  // namespace replaybank
