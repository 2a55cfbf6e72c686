// Checks that Python state is as it was. This runs before every replay: written in Python, it
// would take longer than a small network's whole step.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>

namespace needle {

namespace py = pybind11;

inline bool same(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_CheckExact(a)) {
    const double x = PyFloat_AS_DOUBLE(a), y = PyFloat_AS_DOUBLE(b);
    return std::memcmp(&x, &y, sizeof x) == 0;
  }
  return (PyLong_CheckExact(a) || PyUnicode_CheckExact(a)) &&
         PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

// Calls f on what `name` stands for in `owner`: a dict's entry, anything else's attribute, or
// nothing if it is missing. The name None stands for all of a list, or a dict's keys and values.
template <class F>
void each_value(PyObject* owner, PyObject* name, F f) {
  if (name == Py_None && PyList_Check(owner)) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(owner); ++i) f(PyList_GET_ITEM(owner, i));
  } else if (name == Py_None && PyDict_Check(owner)) {
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(owner, &at, &key, &value);) f(key), f(value);
  } else if (PyDict_Check(owner)) {
    if (PyObject* value = PyDict_GetItem(owner, name)) f(value);
  } else if (auto value = py::reinterpret_steal<py::object>(PyObject_GetAttr(owner, name))) {
    f(value.ptr());
  } else if (PyErr_ExceptionMatches(PyExc_Exception)) {
    PyErr_Clear();
  } else {
    throw py::error_already_set();
  }
}

// Returns (owner, name, *values).
inline py::tuple snapshot(const py::object& owner, const py::object& name) {
  py::list fields;
  fields.append(owner), fields.append(name);
  each_value(owner.ptr(), name.ptr(), [&](PyObject* value) { fields.append(py::handle(value)); });
  return py::tuple(fields);
}

inline bool unchanged(const py::tuple& snapshots) {
  for (py::handle entry : snapshots) {
    PyObject* fields = entry.ptr();
    if (!PyTuple_Check(fields) || PyTuple_GET_SIZE(fields) < 2)
      throw py::type_error("not a snapshot");
    const Py_ssize_t size = PyTuple_GET_SIZE(fields);
    Py_ssize_t i = 2;
    bool equal = true;
    each_value(PyTuple_GET_ITEM(fields, 0), PyTuple_GET_ITEM(fields, 1), [&](PyObject* value) {
      equal = equal && i < size && same(value, PyTuple_GET_ITEM(fields, i++));
    });
    if (!equal || i != size) return false;
  }
  return true;
}

}  // namespace needle
