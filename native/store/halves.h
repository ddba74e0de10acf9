// A gather so large that it pays to give half of its rows to a second thread.
#pragma once

#include "store/gather.h"

namespace replaybank {

// Not if a field is compressed, there is only one processor, or OMP_NUM_THREADS is 1. It reads the
// environment, so needs the GIL.
bool is_worth_halving(const Layout& layout, size_t output_bytes);

void gather_in_halves(const Store& store, std::span<const Output> outputs,
                      std::span<const int64_t> firsts, std::span<const int64_t> lasts);

}  // namespace replaybank
