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

// A guard may hold a weak reference in an object's place. This is null once that object is gone.
[[gnu::always_inline]] inline PyObject* referent(PyObject* held) {
  if (!PyWeakref_CheckRefExact(held)) return held;
  PyObject* object = reinterpret_cast<PyWeakReference*>(held)->wr_object;
  return object != Py_None && Py_REFCNT(object) > 0 ? object : nullptr;
}

inline bool same(PyObject* now, PyObject* held) {
  return now == held || now == referent(held) || are_equal(now, held);
}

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

// A dict's keys and values, a function's code and defaults, a cell's value, an array's bytes and
// layout, or the items of anything else.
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
    static PyObject* const layout[] = {PyUnicode_InternFromString("shape"),
                                       PyUnicode_InternFromString("strides"),
                                       PyUnicode_InternFromString("dtype")};
    for (PyObject* name : layout)
      if (const auto value = if_found(PyObject_GetAttr(owner, name))) f(value.ptr());
  } else {
    for (py::handle item : py::iter(owner)) f(item.ptr());
  }
}

// What `name` stands for in `owner`, or null: an attribute for a string, an item for (key,), and
// else as in guards/builder.py. A class's attribute is what it or a base holds, with nothing bound.
[[gnu::always_inline]] inline py::object look_up(PyObject* owner, PyObject* name) {
  if (name == reinterpret_cast<PyObject*>(&PyType_Type)) return py::type::of(owner);
  if (PyUnicode_Check(name)) {
    if (!PyType_Check(owner)) return if_found(PyObject_GetAttr(owner, name));
    return if_found(Py_XNewRef(_PyType_Lookup(reinterpret_cast<PyTypeObject*>(owner), name)));
  }
  if (name == Py_Ellipsis) return py::int_(py::len(owner));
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

inline bool names_members(PyObject* owner, PyObject* name) {
  return (name == Py_NotImplemented || name == reinterpret_cast<PyObject*>(&PyBaseObject_Type)) &&
         PyType_Check(owner);
}

inline bool is_special(PyObject* name) {
  return PyUnicode_Check(name) && PyUnicode_GET_LENGTH(name) > 4 &&
         PyUnicode_READ_CHAR(name, 0) == '_' && PyUnicode_READ_CHAR(name, 1) == '_';
}

// Lists the version tag of a class, and then the names in it and in its bases, with the values of
// all of them or else of the special methods. Python drops the tag at any change to these classes,
// and draws another at the next look-up. It is 0 if Python has run out of tags.
inline py::list members(PyObject* owner, PyObject* name) {
  static PyObject* const any_name = PyUnicode_InternFromString("__init__");
  auto* type = reinterpret_cast<PyTypeObject*>(owner);
  _PyType_Lookup(type, any_name);
  py::list found;
  found.append(type->tp_version_tag);
  for (PyObject* item : items(type->tp_mro)) {
    found.append(py::handle(item));
    auto* base = reinterpret_cast<PyTypeObject*>(item);
    if (PyType_HasFeature(base, Py_TPFLAGS_IMMUTABLETYPE)) continue;
    for (const auto [key, value] : py::reinterpret_borrow<py::dict>(base->tp_dict)) {
      const bool special = is_special(key.ptr());
      // Python fills in caches such as __slotnames__ when an instance is first copied.
      if (special && (PyList_Check(value.ptr()) || PyDict_Check(value.ptr()))) continue;
      found.append(key);
      if (special || name == Py_NotImplemented) found.append(value);
    }
  }
  return found;
}

// Only a new tag makes this compare the members. If they are the same, `held` takes that tag.
inline bool members_hold(PyObject* owner, PyObject* name, Arguments values) {
  if (values.size() != 1 || !PyList_Check(values[0]) || !PyList_GET_SIZE(values[0]))
    throw py::type_error("not a guard");
  PyObject* held = values[0];
  const unsigned long tag = reinterpret_cast<PyTypeObject*>(owner)->tp_version_tag;
  if (tag && tag == py::handle(PyList_GET_ITEM(held, 0)).cast<unsigned long>()) return true;
  const py::list now = members(owner, name);
  if (PyList_GET_SIZE(now.ptr()) != PyList_GET_SIZE(held)) return false;
  for (Py_ssize_t i = 1; i < PyList_GET_SIZE(held); ++i)
    if (!same(PyList_GET_ITEM(now.ptr(), i), PyList_GET_ITEM(held, i))) return false;
  py::reinterpret_borrow<py::list>(held)[0] = now[0];
  return true;
}

// Returns (owner, name, *values).
inline py::tuple make_guard(const py::object& owner, const py::object& name) {
  if (names_members(owner.ptr(), name.ptr()))
    return py::make_tuple(owner, name, members(owner.ptr(), name.ptr()));
  py::list fields;
  fields.append(owner), fields.append(name);
  if (const auto object = py::reinterpret_borrow<py::object>(referent(owner.ptr())))
    each_value(object.ptr(), name.ptr(), [&](PyObject* x) { fields.append(py::handle(x)); });
  return py::tuple(fields);
}

[[gnu::always_inline]] inline bool holds(PyObject* held, PyObject* name, Arguments values) {
  const auto owner = py::reinterpret_borrow<py::object>(referent(held));
  if (!owner) return false;
  if (names_members(owner.ptr(), name)) return members_hold(owner.ptr(), name, values);
  std::size_t count = 0;
  bool equal = true;
  each_value(owner.ptr(), name, [&](PyObject* now) __attribute__((always_inline)) {
    equal = equal && count < values.size() && same(now, values[count++]);
  });
  return equal && count == values.size();
}

inline bool all_hold(py::handle guards) {
  if (!PyTuple_Check(guards.ptr())) throw py::type_error("not a tuple of guards");
  for (PyObject* guard : items(guards)) {
    if (!PyTuple_Check(guard) || PyTuple_GET_SIZE(guard) < 2) throw py::type_error("not a guard");
    const Arguments fields = items(guard);
    if (!holds(fields[0], fields[1], fields.subspan(2))) return false;
  }
  return true;
}

inline py::object check_guards(py::handle, Arguments arguments) {
  if (arguments.size() != 1) throw py::type_error("check_guards: takes a tuple of guards");
  return py::bool_(all_hold(arguments[0]));
}

}  // namespace needle
