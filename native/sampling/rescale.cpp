#include "sampling/rescale.h"

#include <algorithm>
#include <cstdint>

#include "platform/compiler.h"

namespace replaybank {
namespace {

constexpr size_t kTile = 64;

// Value i takes the terms at i * kStep.
template <size_t kStep, class From, class To>
REPLAYBANK_WIDE void rescale_some(const From* from, To* to, size_t count, const Terms& terms,
                                  size_t first) {
  const double* __restrict origin = terms.origin + first;
  const double* __restrict scale = terms.scale + first;
  const double* __restrict width = terms.width + first;
  const double* __restrict start = terms.start + first;
  for (size_t i = 0, at = 0; i < count; ++i, at += kStep) {
    to[i] = static_cast<To>((from[i] - origin[at]) / scale[at] * width[at] + start[at]);
  }
}

}  // namespace

template <class From, class To>
void rescale(const From* from, To* to, size_t count, Terms terms) {
  if (count == 0) return;
  double tiles[4][kTile];
  if (const size_t cycle = terms.period * terms.run; cycle <= kTile) {  // too short to vectorise
    const size_t length = kTile / cycle * cycle;
    auto tiled = [&](const double* values, double* tile) {
      for (size_t i = 0; i < length; ++i)
        tile[i] = i < cycle ? values[i / terms.run] : tile[i - cycle];
      return tile;
    };
    terms = {tiled(terms.origin, tiles[0]),
             tiled(terms.scale, tiles[1]),
             tiled(terms.width, tiles[2]),
             tiled(terms.start, tiles[3]),
             length,
             1};
  }
  if (terms.run == 1) {
    for (size_t at = 0; at < count; at += terms.period) {
      rescale_some<1>(from + at, to + at, std::min(terms.period, count - at), terms, 0);
    }
    return;
  }
  for (size_t at = 0, set = 0; at < count; at += terms.run, set = (set + 1) % terms.period) {
    rescale_some<0>(from + at, to + at, terms.run, terms, set);
  }
}

template void rescale(const uint8_t*, float*, size_t, Terms);
template void rescale(const float*, float*, size_t, Terms);
template void rescale(const double*, float*, size_t, Terms);
template void rescale(const double*, double*, size_t, Terms);

}  // namespace replaybank
