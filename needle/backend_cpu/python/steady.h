// Decides whether a jitted call is just like the last. tracing/variants.py describes the Terms.
#pragma once

#include "arrays.h"
#include "guard.h"

namespace needle {

// Whether `x` holds, under each name in `fields`, the very value that follows that name.
inline bool has_fields(PyObject* x, Arguments fields) {
  for (std::size_t i = 0; i + 1 < fields.size(); i += 2)
    if (look_up(x, fields[i]).ptr() != fields[i + 1]) return false;
  return true;
}

// Takes a call's arguments and the Terms that they must meet. Returns their arrays, or None.
inline py::object admit(py::handle, Arguments given) {
  if (given.size() != 2 || !PyTuple_Check(given[0]) || !PyTuple_Check(given[1]) ||
      PyTuple_GET_SIZE(given[1]) != 5 || !PyTuple_Check(PyTuple_GET_ITEM(given[1], 2)))
    throw py::type_error("admit: takes a tuple of arguments, and Terms");
  const Arguments arguments = items(given[0]), terms = items(given[1]);
  const py::handle arity = terms[0], takes_arrays = terms[1], fields = terms[2], known = terms[3],
                   snapshots = terms[4];
  static const py::handle array_field = PyUnicode_InternFromString("_array");

  if (arity.cast<std::size_t>() != arguments.size()) return py::none();
  py::tuple arrays(arguments.size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    PyObject* x = arguments[i];
    if (takes_arrays.ptr() == Py_True && is_plain_array(x)) {
      arrays[i] = py::handle(x);
      continue;
    }
    if (!has_fields(x, items(fields)) || std::count(&arguments[0], &arguments[i], x))
      return py::none();
    const int is_known = PySet_Contains(known.ptr(), x);
    if (is_known < 0) throw py::error_already_set();
    if (is_known) return py::none();
    arrays[i] = py::getattr(x, array_field);
  }
  return all_hold(snapshots) ? py::object(arrays) : py::none();
}

}  // namespace needle
