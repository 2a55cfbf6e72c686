// Decides whether a jitted call may take the fast path. See Preconditions in tracing/cache.py.
#pragma once

#include "arrays.h"
#include "guard.h"

namespace needle {

// Whether `fields` maps each of x's own attributes to that attribute's value, or to an Ellipsis.
inline bool has_only(PyObject* x, PyObject* fields) {
  const py::object own = checked(PyObject_GenericGetDict(x, nullptr));
  PyObject *name, *value;
  for (Py_ssize_t at = 0; PyDict_Next(own.ptr(), &at, &name, &value);) {
    const PyObject* expected = PyDict_GetItemWithError(fields, name);
    if (PyErr_Occurred()) throw py::error_already_set();
    if (expected != value && expected != Py_Ellipsis) return false;
  }
  return true;
}

// Takes a call's arguments and their Preconditions. Returns their arrays, or None.
inline py::object check_preconditions(py::handle, Arguments given) {
  if (given.size() != 2 || !PyTuple_Check(given[0]) || !PyTuple_Check(given[1]) ||
      PyTuple_GET_SIZE(given[1]) != 5 || !PyTuple_Check(PyTuple_GET_ITEM(given[1], 0)))
    throw py::type_error("check_preconditions: takes a tuple of arguments, and Preconditions");
  const Arguments arguments = items(given[0]), terms = items(given[1]);
  const Arguments are_arrays = items(terms[0]);
  const py::handle kind = terms[1], fields = terms[2], captured = terms[3], guards = terms[4];
  static const py::handle array_field = PyUnicode_InternFromString("_array");

  if (are_arrays.size() != arguments.size()) return py::none();
  py::tuple arrays(arguments.size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    PyObject* x = arguments[i];
    if (std::count(&arguments[0], &arguments[i], x)) return py::none();
    if (are_arrays[i] == Py_True) {
      if (!is_plain_array(x)) return py::none();
      arrays[i] = py::handle(x);
      continue;
    }
    if (!py::type::handle_of(x).is(kind) || !has_only(x, fields.ptr())) return py::none();
    const int is_captured = PySet_Contains(captured.ptr(), x);
    if (is_captured < 0) throw py::error_already_set();
    if (is_captured) return py::none();
    arrays[i] = py::getattr(x, array_field);
  }
  return all_hold(guards) ? py::object(arrays) : py::none();
}

}  // namespace needle
