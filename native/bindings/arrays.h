// NumPy arrays through NumPy's own C API, which costs far less per call than a generic wrapper.
#pragma once

#include <nanobind/nanobind.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL replaybank_array_api
#ifndef REPLAYBANK_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <type_traits>

#include "errors.h"

namespace replaybank {

namespace nb = nanobind;

using Shape = std::span<const npy_intp>;

// NumPy's booleans are read as bytes, since a view can hold values that a C++ bool cannot.
template <class T>
constexpr int kTypeNumber = std::is_same_v<T, int64_t>  ? NPY_INT64
                            : std::is_same_v<T, float>  ? NPY_FLOAT32
                            : std::is_same_v<T, double> ? NPY_FLOAT64
                                                        : NPY_BOOL;

// Null unless the object is a plain, contiguous, aligned array in the machine's byte order.
inline PyArrayObject* plain_array(PyObject* object) {
  if (!PyArray_CheckExact(object)) return nullptr;
  auto* array = reinterpret_cast<PyArrayObject*>(object);
  return PyArray_ISCARRAY_RO(array) ? array : nullptr;
}

// Returns an argument that is to be changed in place, having checked that it can be.
inline nb::handle writable(nb::handle object) {
  PyArrayObject* array = plain_array(object.ptr());
  require(array && PyArray_ISWRITEABLE(array), "an array cannot be written in place");
  return object;
}

inline bool has_type(PyArrayObject* array, int type) {
  return PyArray_TYPE(array) == type || PyArray_EquivTypenums(PyArray_TYPE(array), type);
}

inline Shape shape_of(PyArrayObject* array) {
  return {PyArray_DIMS(array), static_cast<size_t>(PyArray_NDIM(array))};
}

// An uninitialised array of shape leading + trailing.
inline nb::object new_array(int type, Shape leading, Shape trailing = {}) {
  npy_intp dims[NPY_MAXDIMS];
  require(leading.size() + trailing.size() <= NPY_MAXDIMS, "too many axes");
  std::copy(trailing.begin(), trailing.end(), std::copy(leading.begin(), leading.end(), dims));
  PyObject* array =
      PyArray_SimpleNew(static_cast<int>(leading.size() + trailing.size()), dims, type);
  if (!array) throw nb::python_error();
  return nb::steal(array);
}

inline std::byte* bytes_of(nb::handle array) {
  return static_cast<std::byte*>(PyArray_DATA(reinterpret_cast<PyArrayObject*>(array.ptr())));
}

// The bytes of a plain numeric array, which must have exactly this many.
inline std::byte* bytes_for(nb::handle object, size_t bytes) {
  PyArrayObject* array = plain_array(object.ptr());
  require(array && PyArray_ISNUMBER(array) && static_cast<size_t>(PyArray_NBYTES(array)) == bytes,
          "an array does not match its field");
  return bytes_of(object);
}

template <class T>
class Array {
 public:
  // Wraps an argument. The Python side has already converted it.
  explicit Array(nb::handle object) : object_(nb::borrow(object)) {
    PyArrayObject* array = plain_array(object.ptr());
    require(array && has_type(array, kTypeNumber<T>), "an array has the wrong type or layout");
  }
  explicit Array(Shape shape) : object_(new_array(kTypeNumber<T>, shape)) {}
  static Array of(std::initializer_list<size_t> dims) {
    npy_intp shape[2];
    std::copy(dims.begin(), dims.end(), shape);
    return Array(Shape(shape, dims.size()));
  }

  T* data() const { return reinterpret_cast<T*>(bytes_of(object_)); }
  Shape shape() const { return shape_of(reinterpret_cast<PyArrayObject*>(object_.ptr())); }
  size_t size() const {
    size_t size = 1;
    for (npy_intp length : shape()) size *= static_cast<size_t>(length);
    return size;
  }
  std::span<T> span() const { return {data(), size()}; }
  const nb::object& object() const { return object_; }

 private:
  nb::object object_;
};

inline nb::object as_array(std::span<const int64_t> numbers) {
  const auto array = Array<int64_t>::of({numbers.size()});
  std::ranges::copy(numbers, array.data());
  return array.object();
}

}  // namespace replaybank
