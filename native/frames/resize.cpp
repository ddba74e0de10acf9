#include "frames/resize.h"

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <vector>

#include "platform/compiler.h"

namespace replaybank {
namespace {

constexpr size_t kLanes = 4;  // channels that are summed together, whether or not there are as many

// New pixel i along an axis is the sum of `taps` old ones from firsts[i], times their weights.
// The filter is a triangle, which widens with the reduction.
struct Filter {
  Filter(size_t from, size_t to) : firsts(to) {
    const double scale = static_cast<double>(from) / to, reach = std::max(scale, 1.0);
    taps = std::min(static_cast<size_t>(std::ceil(2 * reach)), from);
    weights.resize(to * taps);
    for (size_t i = 0; i < to; ++i) {
      const double centre = (i + 0.5) * scale - 0.5;
      firsts[i] = std::clamp<double>(std::floor(centre - reach) + 1, 0, from - taps);
      float *own = &weights[i * taps], total = 0;
      for (size_t tap = 0; tap < taps; ++tap) {
        total += own[tap] = std::max(0.0, 1 - std::abs(firsts[i] + tap - centre) / reach);
      }
      for (size_t tap = 0; tap < taps; ++tap) own[tap] /= total;
    }
  }

  size_t taps;
  std::vector<size_t> firsts;
  std::vector<float> weights;
};

// Calls work(taps) with a constant where that is small, so that the loops over it unroll.
template <size_t kTaps = 8, class Work>
void with_taps(size_t taps, Work work) {
  if constexpr (kTaps == 1) {
    work(taps);
  } else if (taps == kTaps) {
    work(std::integral_constant<size_t, kTaps>());
  } else {
    with_taps<kTaps - 1>(taps, work);
  }
}

template <class T>
void blend_rows(const Image<const T>& from, const Filter& filter, size_t y, float* sums) {
  const T* rows = from.values + filter.firsts[y] * from.stride;
  const float* weights = &filter.weights[y * filter.taps];
  const size_t count = from.width * from.channels, stride = from.stride;
  std::fill_n(sums, count, 0.0f);
  for (size_t tap = 0; tap < filter.taps; tap += 2) {
    const bool is_pair = tap + 1 < filter.taps;
    const T *a = rows + tap * stride, *b = is_pair ? a + stride : a;
    const float u = weights[tap], v = is_pair ? weights[tap + 1] : 0;
    if (u == 0 && v == 0) continue;
    for (size_t i = 0; i < count; ++i) sums[i] += u * a[i] + v * b[i];
  }
}

// Reads and writes up to kLanes values beyond the rows' ends.
void blend_columns(const float* row, size_t channels, const Filter& filter, float* sums) {
  with_taps(filter.taps, [&](auto taps) {
    const float* weights = filter.weights.data();
    for (const size_t first : filter.firsts) {
      for (size_t channel = 0; channel < channels; channel += kLanes) {
        const float* values = row + first * channels + channel;
        FourFloats sum{};
        for (size_t tap = 0; tap < taps; ++tap) {
          sum += weights[tap] * *reinterpret_cast<const FourFloats*>(values + tap * channels);
        }
        *reinterpret_cast<FourFloats*>(sums + channel) = sum;
      }
      sums += channels, weights += taps;
    }
  });
}

template <class T>
void resize_by_rows(const Image<const T>& from, const Image<T>& to) {
  const Filter down(from.height, to.height), across(from.width, to.width);
  const size_t count = to.width * to.channels;
  std::vector<float> wide(from.width * from.channels + kLanes), narrow(count + kLanes);
  for (size_t y = 0; y < to.height; ++y) {
    blend_rows(from, down, y, wide.data());
    blend_columns(wide.data(), to.channels, across, narrow.data());
    std::transform(narrow.data(), narrow.data() + count, to.values + y * to.stride, [](float sum) {
      return static_cast<T>(std::is_integral_v<T> ? sum + 0.5f : sum);
    });
  }
}

REPLAYBANK_WIDE void resize_bytes(const Image<const uint8_t>& from, const Image<uint8_t>& to) {
  resize_by_rows(from, to);
}

}  // namespace

void resize(const Image<const uint8_t>& from, const Image<uint8_t>& to) { resize_bytes(from, to); }
void resize(const Image<const float>& from, const Image<float>& to) { resize_by_rows(from, to); }

}  // namespace replaybank
