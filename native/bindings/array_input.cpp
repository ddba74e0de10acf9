#include "bindings/array_input.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <utility>

namespace replaybank {
namespace {

constexpr size_t kMostNarrowed = 1 << 16;  // the scratch space outlives the call
constexpr int64_t kExactInFloat = 1 << 24;

bool has_shape(PyArrayObject* array, const Leaf& leaf, npy_intp rows) {
  const Shape shape = shape_of(array);
  const size_t lead = rows == kSingle ? 0 : 1;
  if (shape.size() != leaf.shape.size() + lead || (lead && shape[0] != rows)) return false;
  for (size_t axis = 0; axis < leaf.shape.size(); ++axis) {
    if (shape[axis + lead] != leaf.shape[axis]) return false;
  }
  return true;
}

bool as_integer(PyObject* object, int64_t& value) {
  int overflow = 0;
  if (PyBool_Check(object)) {
    value = object == Py_True;
  } else if (PyLong_CheckExact(object)) {
    value = PyLong_AsLongLongAndOverflow(object, &overflow);
  } else if (Py_IS_TYPE(object, &PyBoolArrType_Type)) {
    value = PyArrayScalar_VAL(object, Bool) != 0;
  } else if (Py_IS_TYPE(object, &PyInt64ArrType_Type)) {
    value = PyArrayScalar_VAL(object, Int64);
  } else if (Py_IS_TYPE(object, &PyInt32ArrType_Type)) {
    value = PyArrayScalar_VAL(object, Int32);
  } else {
    return false;
  }
  return overflow == 0;
}

bool as_real(PyObject* object, double& value) {
  if (PyFloat_CheckExact(object) || Py_IS_TYPE(object, &PyDoubleArrType_Type)) {
    value = PyFloat_AS_DOUBLE(object);
  } else if (Py_IS_TYPE(object, &PyFloatArrType_Type)) {
    value = PyArrayScalar_VAL(object, Float);
  } else if (int64_t integer;
             as_integer(object, integer) && -kExactInFloat <= integer && integer <= kExactInFloat) {
    value = static_cast<double>(integer);
  } else {
    return false;
  }
  return true;
}

bool fits_float(double value) { return std::fabs(value) <= FLT_MAX; }

}  // namespace

const std::byte* ArrayInput::read(const Leaf& leaf, PyObject* object, npy_intp rows) {
  PyArrayObject* array = plain_array(object);
  source = array ? PyArray_DATA(array) : nullptr;
  if (!array) {
    return rows == kSingle && leaf.shape.empty() ? read_scalar(leaf.type, object) : nullptr;
  }
  if (!has_shape(array, leaf, rows)) return nullptr;
  if (has_type(array, leaf.type)) return bytes_of(object);
  if (leaf.type != NPY_FLOAT32 || PyArray_TYPE(array) != NPY_FLOAT64) return nullptr;
  return narrow(static_cast<const double*>(PyArray_DATA(array)), PyArray_SIZE(array));
}

template <class T>
const std::byte* ArrayInput::keep(T value) {
  std::memcpy(scalar_, &value, sizeof value);
  return scalar_;
}

const std::byte* ArrayInput::read_scalar(int type, PyObject* object) {
  if (type == NPY_FLOAT32 || type == NPY_FLOAT64) {
    double value;
    if (!as_real(object, value) || !fits_float(value)) return nullptr;
    return type == NPY_FLOAT32 ? keep(static_cast<float>(value)) : keep(value);
  }
  int64_t value;
  if (!as_integer(object, value)) return nullptr;
  if (type == NPY_BOOL && (value == 0 || value == 1)) return keep(static_cast<uint8_t>(value));
  if (type == NPY_INT32 && std::in_range<int32_t>(value)) return keep(static_cast<int32_t>(value));
  return type == NPY_INT64 ? keep(value) : nullptr;
}

const std::byte* ArrayInput::narrow(const double* values, size_t count) {
  if (count == 0 || count > kMostNarrowed) return nullptr;
  if (!std::all_of(values, values + count, fits_float)) return nullptr;
  narrowed_.assign(values, values + count);
  return reinterpret_cast<const std::byte*>(narrowed_.data());
}

}  // namespace replaybank
