// The nesting of dicts and tuples around numbered leaves.
#pragma once

#include <vector>

#include "bindings/arrays.h"

namespace replaybank {

constexpr int kMostDepth = 64;  // of nesting, so that no recursion can exhaust the stack

// The type and shape of one step's value.
struct Leaf {
  int type;
  size_t item_bytes;
  std::vector<npy_intp> shape;

  // From an example array, whose first axis is dropped.
  explicit Leaf(nb::handle example);
  size_t bytes() const;
};

struct Item {
  PyObject *key, *value;
};

class Tree {
 public:
  Tree() = default;
  // From dicts and tuples around leaf numbers, each below `leaf_count`.
  Tree(nb::handle nested, size_t leaf_count, int depth = 0);

  // Calls take(leaf, object) on each leaf of `value`; false if the nesting differs or `take` says
  // so. It runs no Python code, so nothing can free the objects meanwhile.
  template <class Take>
  bool flatten(PyObject* value, Take&& take) const {
    if (kind_ == Kind::Leaf) return take(leaf_, value);
    const auto size = static_cast<Py_ssize_t>(children_.size());
    if (kind_ == Kind::Tuple) {
      if (!PyTuple_Check(value) || PyTuple_GET_SIZE(value) != size) return false;
      for (Py_ssize_t i = 0; i < size; ++i) {
        if (!children_[i].flatten(PyTuple_GET_ITEM(value, i), take)) return false;
      }
      return true;
    }
    if (!PyDict_Check(value) || PyDict_GET_SIZE(value) != size) return false;
    PyObject *key, *item;
    size_t child = 0;
    for (Py_ssize_t position = 0; PyDict_Next(value, &position, &key, &item); ++child) {
      if (!find_key(key, child) || !children_[child].flatten(item, take)) return false;
    }
    return true;
  }

  // The same for a dict that is given as its items.
  template <class Take>
  bool flatten(std::span<const Item> items, Take&& take) const {
    if (kind_ != Kind::Dict || items.size() != children_.size()) return false;
    size_t child = 0;
    for (const auto [key, item] : items) {
      if (!find_key(key, child) || !children_[child++].flatten(item, take)) return false;
    }
    return true;
  }

  nb::object build(const nb::object* leaves) const;

 private:
  enum class Kind { Leaf, Dict, Tuple };

  // Sets `child` to the key's place, looking there first.
  bool find_key(PyObject* key, size_t& child) const;

  Kind kind_ = Kind::Tuple;
  size_t leaf_ = 0;
  std::vector<nb::object> keys_;
  std::vector<Tree> children_;
};

}  // namespace replaybank
