#include "bindings/tree.h"

namespace replaybank {

Leaf::Leaf(nb::handle example) {
  PyArrayObject* array = plain_array(example.ptr());
  require(array && PyArray_ISNUMBER(array) && PyArray_NDIM(array) > 0, "not a numeric array");
  type = PyArray_TYPE(array);
  item_bytes = static_cast<size_t>(PyArray_ITEMSIZE(array));
  shape.assign(shape_of(array).begin() + 1, shape_of(array).end());
}

size_t Leaf::bytes() const {
  size_t bytes = item_bytes;
  for (npy_intp length : shape) bytes *= static_cast<size_t>(length);
  return bytes;
}

Tree::Tree(nb::handle nested, size_t leaf_count, int depth) {
  require(depth < kMostDepth, "nested too deeply");
  if (nb::isinstance<nb::dict>(nested)) {
    kind_ = Kind::Dict;
    for (auto [key, child] : nb::borrow<nb::dict>(nested)) {
      keys_.push_back(nb::borrow(key));
      children_.emplace_back(child, leaf_count, depth + 1);
    }
  } else if (nb::isinstance<nb::tuple>(nested)) {
    for (nb::handle child : nested) children_.emplace_back(child, leaf_count, depth + 1);
  } else {
    kind_ = Kind::Leaf;
    leaf_ = nb::cast<size_t>(nested);
    require(leaf_ < leaf_count, "no such leaf");
  }
}

bool Tree::find_key(PyObject* key, size_t& child) const {
  for (size_t tried = 0; tried < keys_.size(); ++tried, ++child) {
    if (child >= keys_.size()) child = 0;
    PyObject* known = keys_[child].ptr();
    if (known == key) return true;
    if (PyUnicode_CheckExact(known) && PyUnicode_CheckExact(key) &&
        PyUnicode_Compare(known, key) == 0) {
      return true;
    }
  }
  return false;
}

nb::object Tree::build(const nb::object* leaves) const {
  if (kind_ == Kind::Leaf) return leaves[leaf_];
  if (kind_ == Kind::Dict) {
    nb::dict built;
    for (size_t i = 0; i < keys_.size(); ++i) built[keys_[i]] = children_[i].build(leaves);
    return built;
  }
  nb::list built;
  for (const Tree& child : children_) built.append(child.build(leaves));
  return nb::tuple(built);
}

}  // namespace replaybank
