// Copies steps out of the store into contiguous arrays.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "store/store.h"

namespace replaybank {

// What an output holds. A row spans a first and a last step, which are often the same one.
enum class Quantity {
  // Of the first step.
  Value,
  Reward,
  Time,
  Episode,
  Stream,
  EpisodeStart,   // the id of the episode's oldest held step
  EpisodeLength,  // evicted steps included
  EpisodeLast,    // the id of its newest step
  Record,         // the index of its record
  // Of the last step.
  NextObs,
  NextValue,  // the successor's value of a field; zeros if there is none
  Terminated,
  Truncated,
  NextKnown,
};

struct Output {
  Quantity quantity;
  size_t field;  // for Value, NextObs and NextValue
  std::byte* data;
  const size_t* places =
      nullptr;  // for a field's values: each row's index in `data`, if not its own
};

// The size of one row of an output. Throws InputError if the layout has no such field.
size_t output_bytes(const Layout& layout, Quantity quantity, size_t field);

// Rows whose id is kPadding are filled with zeros. Precondition: all other ids are held.
void gather(const Store& store, std::span<const Output> outputs, std::span<const int64_t> firsts,
            std::span<const int64_t> lasts);

// Whether a gather is large enough to gain from a second thread. Never if a field is compressed,
// there is one processor, or OMP_NUM_THREADS is 1. It reads the environment, so needs the GIL.
bool is_worth_two_threads(const Layout& layout, size_t bytes);
// As gather(), with half of the rows given to a second thread.
void parallel_gather(const Store& store, std::span<const Output> outputs,
                     std::span<const int64_t> firsts, std::span<const int64_t> lasts);

}  // namespace replaybank
