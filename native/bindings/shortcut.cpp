// The plainest calls of add, add_vector, sample and to_torch, without a Python frame, which would
// cost as much as the work itself.
//
// A shortcut wraps the Python method, and offers each call to the native code that the method would
// reach. So the method runs only for a call that is declined, or has arguments to check.
#include "bindings/pipeline.h"
// After Python.h, which it needs.
#include <structmember.h>

namespace replaybank {
namespace {

// A step's six values, and then the method's keyword-only options.
constexpr size_t kValues = 6, kMostParameters = 9;
constexpr size_t kMostExtras = 64;
constexpr long kUsualRows =
    1 << 16;  // for a larger batch it is worth asking first whether it can fit
using Arguments = std::array<PyObject*, kMostParameters>;

struct Shortcut {
  PyObject base;
  vectorcallfunc call;
  PyObject *attributes, *method;
  PyObject* name;        // of what it calls: an attribute of the instance, or a function of PyTorch
  PyObject* parameters;  // a tuple of their names, without self and the extras
};

// The result, or a null object if the method has to run.
using Offer = nb::object (*)(const Shortcut&, PyObject* const* args, size_t count,
                             PyObject* keywords);

// Null unless the instance's attribute is a T. `held` keeps it alive.
template <class T>
T* target_of(const Shortcut& shortcut, PyObject* instance, nb::object& held) {
  static const nb::handle type = nb::type<T>();
  held = nb::getattr(instance, shortcut.name);
  return held.type().is(type) && nb::inst_ready(held) ? nb::inst_ptr<T>(held) : nullptr;
}

using Write = Written (*)(Ring&, Given&, const Arguments&);

Written add(Ring& ring, Given& given, const Arguments& arguments) {
  PyObject* stream = arguments[kValues];
  static const nb::handle zero = nb::int_(0).release();
  return ring.add(given, stream ? stream : zero.ptr());
}

Written add_vector(Ring& ring, Given& given, const Arguments& arguments) {
  PyObject *streams = arguments[kValues], *where = arguments[kValues + 1];
  if (PyObject* next_known = arguments[kValues + 2]) given.next_known = next_known;
  return ring.add_vector(given, streams ? streams : Py_None, where ? where : Py_None, false);
}

// The parameter's position, or the number of parameters if it is an extra field's name.
size_t position_of(PyObject* name, PyObject* parameters) {
  const auto count = static_cast<size_t>(PyTuple_GET_SIZE(parameters));
  for (size_t i = 0; i < count; ++i) {
    if (PyTuple_GET_ITEM(parameters, i) == name) return i;
  }
  if (PyUnicode_CHECK_INTERNED(name)) return count;  // as the parameters' names are
  for (size_t i = 0; i < count; ++i) {
    if (PyUnicode_Compare(PyTuple_GET_ITEM(parameters, i), name) == 0) return i;
  }
  return count;
}

// Sorts the keyword arguments into `arguments` and `extras`. False if one was given twice,
// or there are too many.
bool read_keywords(const Shortcut& shortcut, PyObject* names, PyObject* const* values,
                   Arguments& arguments, Item*& extras) {
  if (static_cast<size_t>(PyTuple_GET_SIZE(names)) > kMostExtras) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); ++i) {
    PyObject* name = PyTuple_GET_ITEM(names, i);
    if (!PyUnicode_CheckExact(name)) return false;
    const size_t position = position_of(name, shortcut.parameters);
    if (position < static_cast<size_t>(PyTuple_GET_SIZE(shortcut.parameters))) {
      if (std::exchange(arguments[position], values[i])) return false;
      continue;
    }
    *extras++ = {name, values[i]};
  }
  return true;
}

template <Write write>
nb::object offer_steps(const Shortcut& shortcut, PyObject* const* args, size_t count,
                       PyObject* keywords) {
  if (count == 0 || count > 1 + kValues) return {};
  Arguments a{};
  for (size_t i = 1; i < count; ++i) a[i - 1] = args[i];
  Item extras[kMostExtras], *end = extras;
  if (keywords && !read_keywords(shortcut, keywords, args + count, a, end)) return {};
  if (count <= kValues && std::count(a.begin(), a.begin() + kValues, nullptr) > 0) return {};
  nb::object held;
  Ring* ring = target_of<Ring>(shortcut, args[0], held);
  if (!ring) return {};
  Given given{a[0], a[1], a[2], a[3], a[4], a[5], {}, Py_None, {extras, end}};
  return write(*ring, given, a).ids;
}

// A call that fails with this error is declined, so that the method can explain it.
template <class Call>
nb::object declining(PyObject* error_type, Call call) {
  try {
    return call();
  } catch (nb::python_error& error) {
    if (!error.matches(error_type)) throw;
    return {};
  }
}

nb::object offer_draw(const Shortcut& shortcut, PyObject* const* args, size_t count,
                      PyObject* keywords) {
  if (count != 2 || keywords || !PyLong_CheckExact(args[1])) return {};
  int overflows = 0;
  const long rows = PyLong_AsLongAndOverflow(args[1], &overflows);
  if (rows < 1 || rows > kUsualRows) return {};
  nb::object held;
  Pipeline* pipeline = target_of<Pipeline>(shortcut, args[0], held);
  if (!pipeline) return {};
  return declining(PyExc_MemoryError, [&] { return pipeline->sample(args[1]); });
}

nb::object offer_batch(const Shortcut& shortcut, PyObject* const* args, size_t count,
                       PyObject* keywords) {
  static const nb::handle name = interned("torch");
  const nb::object torch = nb::borrow(PyDict_GetItem(PyImport_GetModuleDict(), name.ptr()));
  if (count != 1 || keywords || !torch.is_valid()) return {};
  return declining(PyExc_Exception,
                   [&] { return converted(args[0], nb::getattr(torch, shortcut.name)); });
}

template <Offer offer>
PyObject* call(PyObject* self, PyObject* const* args, size_t flagged_count, PyObject* keywords) {
  const Shortcut& shortcut = *reinterpret_cast<Shortcut*>(self);
  try {
    nb::object result = offer(shortcut, args, PyVectorcall_NARGS(flagged_count), keywords);
    if (result.is_valid()) return result.release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception&) {  // nothing was done, and the method will raise it anew
  }
  return PyObject_Vectorcall(shortcut.method, args, flagged_count, keywords);
}

PyObject* bind_to(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

// It is pickled and copied by its name, as a function is.
PyObject* by_name(PyObject* self, PyObject*) {
  return PyObject_GetAttrString(self, "__qualname__");
}

PyMethodDef methods[] = {{"__reduce__", by_name, METH_NOARGS, nullptr}, {}};
PyMemberDef members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Shortcut, call), READONLY, nullptr},
    {"__dictoffset__", T_PYSSIZET, offsetof(Shortcut, attributes), READONLY, nullptr},
    {}};
PyGetSetDef properties[] = {{"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                       {Py_tp_descr_get, reinterpret_cast<void*>(bind_to)},
                       {Py_tp_methods, methods},
                       {Py_tp_members, members},
                       {Py_tp_getset, properties},
                       {}};
PyType_Spec spec = {"replaybank._native.Shortcut", sizeof(Shortcut), 0,
                    Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION |
                        Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
                    slots};

// There are only a few, made with their classes, so what they refer to is never released.
template <Offer offer>
nb::object make(nb::str name, nb::callable method) {
  const nb::object code = method.attr("__code__");
  const auto count =
      nb::cast<size_t>(code.attr("co_argcount")) + nb::cast<size_t>(code.attr("co_kwonlyargcount"));
  nb::tuple parameters(code.attr("co_varnames")[nb::slice(size_t{1}, count)]);
  require(parameters.size() <= kMostParameters, "the method has too many parameters");
  static auto* type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  const nb::object made = nb::steal(type ? PyType_GenericAlloc(type, 0) : nullptr);
  if (!made.is_valid()) throw nb::python_error();
  auto& shortcut = *reinterpret_cast<Shortcut*>(made.ptr());
  shortcut.call = call<offer>;
  shortcut.method = method.inc_ref().ptr();
  shortcut.name = name.release().ptr();
  shortcut.parameters = parameters.release().ptr();
  return nb::module_::import_("functools").attr("update_wrapper")(made, method);
}

}  // namespace

// Each takes a Shortcut's name, and gives a decorator.
void bind_shortcuts(nb::module_& module) {
  auto decorator = [](auto make) {
    return [make](nb::str name) {
      return nb::module_::import_("functools").attr("partial")(nb::cpp_function(make), name);
    };
  };
  module.def("add_shortcut", decorator(make<offer_steps<add>>));
  module.def("add_vector_shortcut", decorator(make<offer_steps<add_vector>>));
  module.def("sample_shortcut", decorator(make<offer_draw>));
  module.def("to_torch_shortcut", decorator(make<offer_batch>));
  module.attr("USUAL_ROWS") = kUsualRows;
}

}  // namespace replaybank
