// Making and converting a Batch. Between a network's updates the caches are cold, and a Python
// frame for either would cost a tenth of a small batch.
#pragma once

#include "bindings/arrays.h"

namespace replaybank {

// A Batch that takes over this dict of fields.
nb::object adopt(nb::dict fields);

// A Batch with `convert` applied to each array, except those that stay NumPy.
nb::object converted(nb::handle batch, nb::handle convert);

inline nb::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

}  // namespace replaybank
