// Normalising an array, or the planned leaves of a batch.
#include <string>

#include "bindings/ring.h"
#include "sampling/rescale.h"

namespace replaybank {
namespace {

// `array` is (4, ...), shaped like the values' last axes or with 1 for all but the first of those.
Terms terms_for(const Array<double>& array, Shape values) {
  require(
      !array.shape().empty() && array.shape()[0] == 4 && array.shape().size() <= values.size() + 1,
      "the statistics do not match the values");
  const Shape shape = array.shape().subspan(1), own = values.last(shape.size());
  const size_t period = array.size() / 4;
  size_t run = 1;
  if (!std::ranges::equal(shape, own)) {
    require(shape[0] == own[0] && static_cast<size_t>(own[0]) == period,
            "the statistics do not match the values");
    for (npy_intp length : own.subspan(1)) run *= static_cast<size_t>(length);
  }
  const double* terms = array.data();
  return {terms, terms + period, terms + 2 * period, terms + 3 * period, period, run};
}

template <class From, class To>
nb::object rescaled_as(const nb::object& values, nb::handle term_array, bool in_place) {
  PyArrayObject* from = plain_array(values.ptr());
  const Terms terms = terms_for(Array<double>(term_array), shape_of(from));
  in_place &= std::is_same_v<From, To> && PyArray_ISWRITEABLE(from);
  const Array<To> result = in_place ? Array<To>(values) : Array<To>(shape_of(from));
  const auto* first = reinterpret_cast<const From*>(bytes_of(values));
  Lock none;
  copying(result.size() * sizeof(To), none,
          [&, to = result.data(), count = result.size()] { rescale(first, to, count, terms); });
  return result.object();
}

nb::object rescaled(nb::handle terms, bool in_place, nb::object values) {
  require(PyArray_Check(values.ptr()), "only an array can be normalised");
  const int type = PyArray_TYPE(reinterpret_cast<PyArrayObject*>(values.ptr()));
  const int read_as = type == NPY_FLOAT32 || type == NPY_UINT8 ? type : NPY_FLOAT64;
  if (!plain_array(values.ptr()) || read_as != type) {
    const int flags = NPY_ARRAY_CARRAY_RO | NPY_ARRAY_FORCECAST | NPY_ARRAY_ENSUREARRAY;
    values = nb::steal(PyArray_FROM_OTF(values.ptr(), read_as, flags));
    if (!values.is_valid()) throw nb::python_error();
  }
  if (type == NPY_FLOAT32) return rescaled_as<float, float>(values, terms, in_place);
  if (type == NPY_UINT8) return rescaled_as<uint8_t, float>(values, terms, in_place);
  if (type == NPY_FLOAT64) return rescaled_as<double, double>(values, terms, in_place);
  return rescaled_as<double, float>(values, terms, in_place);
}

// False if it holds anything but dicts, tuples, plain arrays, floats and None.
bool write_contents(PyObject* node, std::string& to, int depth = 0) {
  auto write = [&](auto value) { to.append(reinterpret_cast<const char*>(&value), sizeof value); };
  if (depth >= kMostDepth) return false;
  if (PyArrayObject* array = plain_array(node)) {
    write(PyArray_TYPE(array));
    for (npy_intp length : shape_of(array)) write(length);
    to.append(PyArray_BYTES(array), PyArray_NBYTES(array));
    return PyArray_ISNUMBER(array);
  }
  if (PyDict_CheckExact(node)) {
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(node, &position, &key, &value);) {
      write(key);
      if (!write_contents(value, to, depth + 1)) return false;
    }
    return true;
  }
  if (PyTuple_CheckExact(node)) {
    for (nb::handle item : nb::borrow<nb::tuple>(node)) {
      if (!write_contents(item.ptr(), to, depth + 1)) return false;
    }
    return true;
  }
  if (PyFloat_Check(node)) return write(PyFloat_AS_DOUBLE(node)), true;
  return node == Py_None;
}

// Normalises or casts leaves of a batch, for as long as the statistics stay as they are. Their
// owner may change them in place, as for running means.
class Rescaler {
 public:
  // Each step is (path, terms), or (path, function), and leads through dicts and tuples to a dict.
  Rescaler(nb::list steps, nb::tuple statistics) : statistics_(statistics) {
    for (nb::handle step : steps) steps_.emplace_back(nb::cast<nb::tuple>(step[0]), step[1]);
    require(write_contents(statistics.ptr(), contents_), "these statistics cannot be watched");
  }

  // False, with nothing done, if the statistics have changed.
  bool apply(nb::handle fields) {
    now_.clear();
    if (!write_contents(statistics_.ptr(), now_) || now_ != contents_) return false;
    for (const auto& [path, change] : steps_) {
      nb::object holder, leaf = nb::borrow(fields);
      nb::handle key;
      for (nb::handle next : path) leaf = nb::object((holder = leaf)[key = next]);
      require(key.is_valid(), "a step has no path");
      holder[key] = PyArray_Check(change.ptr()) ? rescaled(change, true, leaf) : change(leaf);
    }
    return true;
  }

 private:
  std::vector<std::pair<nb::tuple, nb::object>> steps_;
  nb::tuple statistics_;
  std::string contents_, now_;
};

bool can_watch(nb::handle statistics) {
  std::string contents;
  return write_contents(statistics.ptr(), contents);
}

}  // namespace

void bind_rescaling(nb::module_& module) {
  module.def("rescale", rescaled).def("can_watch", can_watch);
  nb::class_<Rescaler>(module, "Rescaler")
      .def(nb::init<nb::list, nb::tuple>())
      .def("apply", &Rescaler::apply);
}

}  // namespace replaybank
