// Failures that the bindings turn into ReplayErrors of the same name.
#pragma once

#include <stdexcept>

namespace replaybank {

struct InputError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct UnknownIdError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct OutOfMemoryError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct FileAccessError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw InputError(message);
}

}  // namespace replaybank
