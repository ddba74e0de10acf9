// Buffer.add and add_vector, without a Python frame, which would cost as much as the write itself.
//
// A shortcut wraps the Python method. It offers a call with just the six positional arguments to
// the ring, and passes any other call, and any that the ring declines, to that method.
#include "bindings/ring.h"
// After Python.h, which it needs.
#include <structmember.h>

namespace replaybank {
namespace {

struct Shortcut {
  PyObject base;
  vectorcallfunc call;
  PyObject *attributes, *method, *ring_name, *no_extras;
};

using Write = nb::object (*)(Ring&, const Given&);

nb::object add(Ring& ring, const Given& given) { return ring.add(given, nb::int_(0)); }
nb::object add_vector(Ring& ring, const Given& given) {
  return ring.add_vector(given, Py_None, Py_None);
}

template <Write write>
PyObject* call(PyObject* self, PyObject* const* args, size_t flagged_count, PyObject* keywords) {
  const Shortcut& shortcut = *reinterpret_cast<Shortcut*>(self);
  if (PyVectorcall_NARGS(flagged_count) == 7 && !keywords) {
    const nb::object ring = nb::steal(PyObject_GetAttr(args[0], shortcut.ring_name));
    if (!ring.is_valid()) return nullptr;
    try {
      nb::object result = write(nb::cast<Ring&>(ring), {args[1], args[2], args[3], args[4], args[5],
                                                        args[6], shortcut.no_extras, Py_None});
      if (!result.is_none()) return result.release().ptr();
    } catch (nb::python_error& error) {
      error.restore();
      return nullptr;
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    } catch (const std::exception&) {  // nothing was written, and the method will raise it anew
    }
  }
  return PyObject_Vectorcall(shortcut.method, args, flagged_count, keywords);
}

PyObject* bind_to(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

PyMemberDef members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Shortcut, call), READONLY, nullptr},
    {"__dictoffset__", T_PYSSIZET, offsetof(Shortcut, attributes), READONLY, nullptr},
    {}};
PyGetSetDef properties[] = {{"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                       {Py_tp_descr_get, reinterpret_cast<void*>(bind_to)},
                       {Py_tp_members, members},
                       {Py_tp_getset, properties},
                       {}};
PyType_Spec spec = {"replaybank._native.Shortcut", sizeof(Shortcut), 0,
                    Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION |
                        Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
                    slots};

// There are only two, made with the class, so what they refer to is never released.
template <Write write>
nb::object make(nb::callable method) {
  static auto* type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  const nb::object made = nb::steal(type ? PyType_GenericAlloc(type, 0) : nullptr);
  if (!made.is_valid()) throw nb::python_error();
  auto& shortcut = *reinterpret_cast<Shortcut*>(made.ptr());
  shortcut.call = call<write>;
  shortcut.method = method.inc_ref().ptr();
  shortcut.no_extras = nb::dict().release().ptr();
  if (!(shortcut.ring_name = PyUnicode_InternFromString("_ring"))) throw nb::python_error();
  return nb::module_::import_("functools").attr("update_wrapper")(made, method);
}

}  // namespace

void bind_shortcuts(nb::module_& module) {
  module.def("add_shortcut", make<add>).def("add_vector_shortcut", make<add_vector>);
}

}  // namespace replaybank
