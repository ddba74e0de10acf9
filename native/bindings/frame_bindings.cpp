// Resizing a camera's frame, without the GIL.
#include "bindings/ring.h"
#include "frames/resize.h"

namespace replaybank {
namespace {

// Its rows may lie apart, as those of FFmpeg's frames do.
template <class T>
Image<T> image_of(PyArrayObject* array) {
  const Shape shape = shape_of(array);
  const npy_intp* strides = PyArray_STRIDES(array);
  const npy_intp size = sizeof(T);
  require(PyArray_SIZE(array) > 0 && strides[0] >= 0 && PyArray_ISALIGNED(array) &&
              (shape[1] == 1 || strides[1] == shape[2] * size) &&
              (shape[2] == 1 || strides[2] == size),
          "an image is empty, or its pixels are not side by side");
  return {static_cast<T*>(PyArray_DATA(array)), static_cast<size_t>(shape[0]),
          static_cast<size_t>(shape[1]), static_cast<size_t>(shape[2]),
          static_cast<size_t>(strides[0] / size)};
}

template <class T>
void resize_arrays(PyArrayObject* from, PyArrayObject* to) {
  Lock none;
  copying(kBytesWorthReleasingGil, none,
          [source = image_of<const T>(from), target = image_of<T>(to)] { resize(source, target); });
}

nb::object resize_image(nb::handle image, npy_intp height, npy_intp width) {
  auto* from = reinterpret_cast<PyArrayObject*>(image.ptr());
  require(PyArray_Check(image.ptr()) && PyArray_NDIM(from) == 3 && PyArray_ISNOTSWAPPED(from) &&
              (has_type(from, NPY_UINT8) || has_type(from, NPY_FLOAT32)),
          "an image has the wrong type or shape");
  const npy_intp shape[] = {height, width, PyArray_DIM(from, 2)};
  const nb::object resized = new_array(PyArray_TYPE(from), shape);
  PyArrayObject* to = plain_array(resized.ptr());
  has_type(from, NPY_UINT8) ? resize_arrays<uint8_t>(from, to) : resize_arrays<float>(from, to);
  return resized;
}

}  // namespace

void bind_frames(nb::module_& module) { module.def("resize_image", resize_image); }

}  // namespace replaybank
