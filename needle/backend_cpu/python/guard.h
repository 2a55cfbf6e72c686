// Checks that Python state is as it was. This runs before every replay: written in Python, it
// would take longer than a small network's whole step.
#pragma once

#include <cstring>

#include "fastcall.h"

namespace needle {

inline bool same(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_CheckExact(a)) {
    const double x = PyFloat_AS_DOUBLE(a), y = PyFloat_AS_DOUBLE(b);
    return std::memcmp(&x, &y, sizeof x) == 0;
  }
  if (PyTuple_CheckExact(a) && PyTuple_GET_SIZE(a) == PyTuple_GET_SIZE(b)) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(a); ++i) {
      PyObject *x = PyTuple_GET_ITEM(a, i), *y = PyTuple_GET_ITEM(b, i);
      if (x != y && (PyTuple_CheckExact(x) || !same(x, y))) return false;
    }
    return true;
  }
  return (PyLong_CheckExact(a) || PyUnicode_CheckExact(a) || PyBytes_CheckExact(a)) &&
         PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

// Calls f on the result of a look-up, unless that failed: a place may well be empty.
template <class F>
[[gnu::always_inline]] inline void if_found(PyObject* result, F f) {
  if (result) return f(py::reinterpret_steal<py::object>(result).ptr());
  if (!PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
  PyErr_Clear();
}

// A dict's keys and values, a function's code and defaults, a cell's value, an array's bytes, or
// the items of anything else.
template <class F>
void each_item(PyObject* owner, F f) {
  if (PyList_Check(owner)) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(owner); ++i) f(PyList_GET_ITEM(owner, i));
  } else if (PyDict_Check(owner)) {
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(owner, &at, &key, &value);) f(key), f(value);
  } else if (PyFunction_Check(owner)) {
    for (PyObject* part : {PyFunction_GET_CODE(owner), PyFunction_GET_DEFAULTS(owner),
                           PyFunction_GET_KW_DEFAULTS(owner)})
      f(part ? part : Py_None);
  } else if (PyCell_Check(owner)) {
    if (PyCell_GET(owner)) f(PyCell_GET(owner));
  } else if (PyObject_CheckBuffer(owner)) {
    if_found(PyObject_CallMethod(owner, "tobytes", nullptr), f);
  } else {
    for (py::handle item : py::iter(owner)) f(item.ptr());
  }
}

inline PyObject* in_dict(PyObject* dict, PyObject* key) {
  PyObject* value = PyDict_GetItemWithError(dict, key);
  if (!value && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

// What the class or the first of its bases to have `name` holds under it, with nothing bound.
template <class F>
void in_class(PyTypeObject* type, PyObject* name, F f) {
  for (Py_ssize_t i = 0; type->tp_mro && i < PyTuple_GET_SIZE(type->tp_mro); ++i) {
    PyObject* members = reinterpret_cast<PyTypeObject*>(PyTuple_GET_ITEM(type->tp_mro, i))->tp_dict;
    if (PyObject* value = members ? in_dict(members, name) : nullptr) return f(value);
  }
}

// Calls f on what `name` stands for in `owner`: an attribute for a string, an item for (key,), the
// length for an Ellipsis, and all the contents for None.
template <class F>
[[gnu::always_inline]] inline void each_value(PyObject* owner, PyObject* name, F f) {
  if (PyTuple_CheckExact(name) && PyTuple_GET_SIZE(name) == 1) {
    PyObject* key = PyTuple_GET_ITEM(name, 0);
    if (!PyDict_Check(owner)) return if_found(PyObject_GetItem(owner, key), f);
    if (PyObject* value = in_dict(owner, key)) f(value);
  } else if (name == Py_None) {
    each_item(owner, f);
  } else if (name == Py_Ellipsis) {
    f(py::int_(py::len(owner)).ptr());
  } else if (PyType_Check(owner)) {
    in_class(reinterpret_cast<PyTypeObject*>(owner), name, f);
  } else {
    if_found(PyObject_GetAttr(owner, name), f);
  }
}

// Returns (owner, name, *values).
inline py::tuple snapshot(const py::object& owner, const py::object& name) {
  py::list fields;
  fields.append(owner), fields.append(name);
  each_value(owner.ptr(), name.ptr(), [&](PyObject* value) { fields.append(py::handle(value)); });
  return py::tuple(fields);
}

inline py::object unchanged(py::handle, Arguments arguments) {
  if (arguments.size() != 1 || !PyTuple_Check(arguments[0]))
    throw py::type_error("unchanged: takes a tuple of snapshots");
  for (PyObject* fields : items(py::reinterpret_borrow<py::tuple>(arguments[0]))) {
    if (!PyTuple_Check(fields) || PyTuple_GET_SIZE(fields) < 2)
      throw py::type_error("not a snapshot");
    const Py_ssize_t size = PyTuple_GET_SIZE(fields);
    Py_ssize_t i = 2;
    bool equal = true;
    each_value(PyTuple_GET_ITEM(fields, 0), PyTuple_GET_ITEM(fields, 1), [&](PyObject* value) {
      PyObject* before = i < size ? PyTuple_GET_ITEM(fields, i) : nullptr;
      equal = equal && (value == before || (before && same(value, before)));
      ++i;
    });
    if (!equal || i != size) return py::bool_(false);
  }
  return py::bool_(true);
}

}  // namespace needle
