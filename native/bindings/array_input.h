// Reads one leaf of a write from a Python object. It takes the common exact cases and declines the
// rest, which Python then converts or explains.
#pragma once

#include <vector>

#include "bindings/tree.h"

namespace replaybank {

constexpr npy_intp kSingle = -1;  // as a row count: one step, with no leading axis

class ArrayInput {
 public:
  // Null to decline. The bytes stay valid while the object lives and until the next call.
  const std::byte* read(const Leaf& leaf, PyObject* object, npy_intp rows);

  const void* source = nullptr;  // the data of the array last read; null for a scalar

 private:
  const std::byte* read_scalar(int type, PyObject* object);
  const std::byte* narrow(const double* values, size_t count);
  template <class T>
  const std::byte* keep(T value);

  alignas(8) std::byte scalar_[8];
  std::vector<float> narrowed_;
};

}  // namespace replaybank
