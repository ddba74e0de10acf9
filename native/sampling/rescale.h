// Normalising values: (value - origin) / scale * width + start, in double precision.
#pragma once

#include <cstddef>

namespace replaybank {

// Each set of terms serves `run` consecutive values, and the `period` sets then repeat.
struct Terms {
  const double *origin, *scale, *width, *start;
  size_t period, run;
};

// `to` may be `from`. Precondition: `count` is a multiple of period * run.
template <class From, class To>
void rescale(const From* from, To* to, size_t count, Terms terms);

}  // namespace replaybank
