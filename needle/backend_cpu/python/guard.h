// Checks that Python state is as it was. This runs before every replay: written in Python, it
// would take longer than a small network's whole step.
#pragma once

#include <cstring>

#include "arrays.h"
#include "fastcall.h"

namespace needle {

inline bool are_equal(PyObject* a, PyObject* b) {
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_CheckExact(a)) {
    const double x = PyFloat_AS_DOUBLE(a), y = PyFloat_AS_DOUBLE(b);
    return std::memcmp(&x, &y, sizeof x) == 0;
  }
  if (PyTuple_CheckExact(a) && PyTuple_GET_SIZE(a) == PyTuple_GET_SIZE(b)) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(a); ++i) {
      PyObject *x = PyTuple_GET_ITEM(a, i), *y = PyTuple_GET_ITEM(b, i);
      if (x != y && (PyTuple_CheckExact(x) || !are_equal(x, y))) return false;
    }
    return true;
  }
  return (PyLong_CheckExact(a) || PyUnicode_CheckExact(a) || PyBytes_CheckExact(a)) &&
         PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

inline bool same(PyObject* a, PyObject* b) { return a == b || are_equal(a, b); }

// Takes over the result of a look-up, which is null if that failed: a place may well be empty.
[[gnu::always_inline]] inline py::object if_found(PyObject* result) {
  if (!result && PyErr_Occurred()) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
    PyErr_Clear();
  }
  return py::reinterpret_steal<py::object>(result);
}

template <class F>
[[gnu::always_inline]] inline void each_entry(PyObject* dict, F f) {
  PyObject *key, *value;
  for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) f(key), f(value);
}

// A dict's keys and values, a function's code and defaults, a cell's value, an array's bytes, or
// the items of anything else.
template <class F>
[[gnu::always_inline]] inline void each_item(PyObject* owner, F f) {
  if (PyList_Check(owner)) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(owner); ++i) f(PyList_GET_ITEM(owner, i));
  } else if (PyDict_Check(owner)) {
    each_entry(owner, f);
  } else if (PyFunction_Check(owner)) {
    for (PyObject* part : {PyFunction_GET_CODE(owner), PyFunction_GET_DEFAULTS(owner),
                           PyFunction_GET_KW_DEFAULTS(owner)})
      f(part ? part : Py_None);
  } else if (PyCell_Check(owner)) {
    if (PyCell_GET(owner)) f(PyCell_GET(owner));
  } else if (PyObject_CheckBuffer(owner)) {
    if (const auto bytes = if_found(PyObject_CallMethod(owner, "tobytes", nullptr))) f(bytes.ptr());
  } else {
    for (py::handle item : py::iter(owner)) f(item.ptr());
  }
}

// Python's own caches rest on this tag, which it drops at any change to a class or its bases, and
// draws anew at the next look-up. Should it run out of tags, this gives what equals nothing.
inline py::object version_of(PyTypeObject* type) {
  static PyObject* const any_name = PyUnicode_InternFromString("__init__");
  _PyType_Lookup(type, any_name);
  return type->tp_version_tag ? py::object(py::int_(type->tp_version_tag)) : py::list();
}

// What `name` stands for in `owner`, or null: an attribute for a string, an item for (key,), and
// else as in tracing/guards.py. A class's attribute is what it or a base holds, with nothing bound.
[[gnu::always_inline]] inline py::object look_up(PyObject* owner, PyObject* name) {
  if (name == reinterpret_cast<PyObject*>(&PyType_Type)) return py::type::of(owner);
  if (PyUnicode_Check(name)) {
    if (!PyType_Check(owner)) return if_found(PyObject_GetAttr(owner, name));
    return if_found(Py_XNewRef(_PyType_Lookup(reinterpret_cast<PyTypeObject*>(owner), name)));
  }
  if (name == Py_Ellipsis) return py::int_(py::len(owner));
  if (name == Py_NotImplemented && PyType_Check(owner))
    return version_of(reinterpret_cast<PyTypeObject*>(owner));
  if (!PyTuple_Check(name) || PyTuple_GET_SIZE(name) != 1) throw py::type_error("not a name");
  PyObject* key = PyTuple_GET_ITEM(name, 0);
  if (!PyDict_Check(owner)) return if_found(PyObject_GetItem(owner, key));
  PyObject* value = PyDict_GetItemWithError(owner, key);
  if (!value && PyErr_Occurred()) throw py::error_already_set();
  return py::reinterpret_borrow<py::object>(value);
}

// Calls f on all that `name` stands for: None for the contents, `dict` for the attributes.
template <class F>
[[gnu::always_inline]] inline void each_value(PyObject* owner, PyObject* name, F f) {
  if (name == Py_None) {
    each_item(owner, f);
  } else if (name == reinterpret_cast<PyObject*>(&PyDict_Type)) {
    each_entry(checked(PyObject_GenericGetDict(owner, nullptr)).ptr(), f);
  } else if (const py::object value = look_up(owner, name)) {
    f(value.ptr());
  }
}

// Returns (owner, name, *values).
inline py::tuple snapshot(const py::object& owner, const py::object& name) {
  py::list fields;
  fields.append(owner), fields.append(name);
  each_value(owner.ptr(), name.ptr(), [&](PyObject* value) { fields.append(py::handle(value)); });
  return py::tuple(fields);
}

[[gnu::always_inline]] inline bool holds(PyObject* owner, PyObject* name, Arguments values) {
  std::size_t count = 0;
  bool equal = true;
  each_value(owner, name, [&](PyObject* now) __attribute__((always_inline)) {
    equal = equal && count < values.size() && same(now, values[count++]);
  });
  return equal && count == values.size();
}

inline bool all_hold(py::handle snapshots) {
  if (!PyTuple_Check(snapshots.ptr())) throw py::type_error("not a tuple of snapshots");
  for (PyObject* snapshot : items(snapshots)) {
    if (!PyTuple_Check(snapshot) || PyTuple_GET_SIZE(snapshot) < 2)
      throw py::type_error("not a snapshot");
    const Arguments fields = items(snapshot);
    if (!holds(fields[0], fields[1], fields.subspan(2))) return false;
  }
  return true;
}

inline py::object unchanged(py::handle, Arguments arguments) {
  if (arguments.size() != 1) throw py::type_error("unchanged: takes a tuple of snapshots");
  return py::bool_(all_hold(arguments[0]));
}

}  // namespace needle
