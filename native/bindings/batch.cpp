#include "bindings/batch.h"

#include "bindings/ring.h"

namespace replaybank {
namespace {

// What _batch.py gives define_batch(), which is never released.
struct {
  nb::handle type, stay_numpy, convert_nest, register_pytree, next;
  nb::handle dict = interned("__dict__"), jax = interned("jax"), one_step = interned("one_step");
}* batches = nullptr;

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

nb::dict copy_of(nb::handle mapping) {
  return nb::steal<nb::dict>(PyDict_CheckExact(mapping.ptr())
                                 ? checked(PyDict_Copy(mapping.ptr())).release()
                                 : nb::dict().type()(mapping).release());
}

nb::object holding(const nb::dict& fields) {
  auto* type = reinterpret_cast<PyTypeObject*>(batches->type.ptr());
  nb::object batch = checked(PyBaseObject_Type.tp_new(type, nb::tuple().ptr(), nullptr));
  nb::setattr(batch, batches->dict, fields);
  return batch;
}

void define_batch(nb::type_object type, nb::frozenset stay_numpy, nb::callable convert_nest,
                  nb::callable register_pytree, nb::str next) {
  batches = new std::remove_pointer_t<decltype(batches)>{type.release(), stay_numpy.release(),
                                                         convert_nest.release(),
                                                         register_pytree.release(), next.release()};
}

}  // namespace

nb::object adopt(nb::dict fields) {
  require(batches, "Batch has not been defined");
  if (batches->register_pytree && PyDict_GetItem(PyImport_GetModuleDict(), batches->jax.ptr()) &&
      nb::cast<bool>(batches->register_pytree())) {
    batches->register_pytree = {};
  }
  if (fields.contains(batches->one_step)) {
    fields[batches->one_step] = adopt(copy_of(nb::object(fields[batches->one_step])));
  }
  if (fields.contains(batches->next)) {
    fields["next"] = holding(copy_of(fields.attr("pop")(batches->next)));
  }
  return holding(fields);
}

nb::object converted(nb::handle batch, nb::handle convert) {
  require(batches, "Batch has not been defined");
  const nb::dict fields = copy_of(checked(PyObject_GenericGetDict(batch.ptr(), nullptr)));
  PyObject *name, *value;
  for (Py_ssize_t position = 0; PyDict_Next(fields.ptr(), &position, &name, &value);) {
    if (PySet_Contains(batches->stay_numpy.ptr(), name)) continue;
    fields[nb::handle(name)] = PyArray_CheckExact(value)
                                   ? checked(PyObject_CallOneArg(convert.ptr(), value))
                                   : batches->convert_nest(convert, nb::handle(value));
  }
  return holding(fields);
}

void bind_batches(nb::module_& module) {
  module.def("define_batch", define_batch).def("adopt", adopt).def("converted", converted);
}

}  // namespace replaybank
