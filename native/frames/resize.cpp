#include "frames/resize.h"

#include <algorithm>
#include <cmath>
#include <span>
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

// Bytes are summed in fixed point, in 16 bits, which takes half the time of floats.
template <class T>
using Sum = std::conditional_t<std::is_integral_v<T>, uint16_t, float>;
constexpr float kFixedOne = 256;

void add_row(const uint8_t* row, float weight, std::span<uint16_t> sums) {
  const uint16_t fixed = std::min(weight * 65536 + 0.5f, 65535.0f);
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += uint32_t{fixed} * uint16_t(row[i] << 8) >> 16;
}

void add_row(const float* row, float weight, std::span<float> sums) {
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += weight * row[i];
}

template <class T>
void blend_rows(const Image<const T>& from, const Filter& filter, size_t y,
                std::span<Sum<T>> sums) {
  std::ranges::fill(sums, 0);
  for (size_t tap = 0; tap < filter.taps; ++tap) {
    const float weight = filter.weights[y * filter.taps + tap];
    if (weight > 0) add_row(from.values + (filter.firsts[y] + tap) * from.stride, weight, sums);
  }
}

// Blends kLanes channels, so it spills into the next pixel, and past the ends of both rows.
void blend_columns(const float* row, size_t channels, const Filter& filter, float* sums) {
  with_taps(filter.taps, [=, weights = filter.weights.data(), &filter](auto taps) mutable {
    for (const size_t first : filter.firsts) {
      const auto term = [&](size_t tap) {
        return weights[tap] * *reinterpret_cast<const FourFloats*>(row + (first + tap) * channels);
      };
      FourFloats sum = term(0);
      for (size_t tap = 1; tap < taps; ++tap) sum += term(tap);
      *reinterpret_cast<FourFloats*>(sums) = sum;
      sums += channels, weights += taps;
    }
  });
}

template <class T>
void resize_by_rows(const Image<const T>& from, const Image<T>& to) {
  const Filter down(from.height, to.height), across(from.width, to.width);
  const size_t count = to.width * to.channels;
  std::vector<Sum<T>> sums(from.width * from.channels);
  std::vector<float> wide(sums.size() + kLanes), narrow(count + kLanes);
  for (size_t y = 0; y < to.height; ++y) {
    blend_rows(from, down, y, sums);
    std::copy(sums.begin(), sums.end(), wide.begin());
    for (size_t group = (to.channels + kLanes - 1) / kLanes; group-- > 0;) {  // spills first
      blend_columns(&wide[group * kLanes], to.channels, across, &narrow[group * kLanes]);
    }
    std::transform(narrow.data(), narrow.data() + count, to.values + y * to.stride, [](float sum) {
      return static_cast<T>(std::is_integral_v<T> ? sum / kFixedOne + 0.5f : sum);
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
