// Functions that Python calls with its arguments as they lie, by METH_FASTCALL. Going through
// pybind11's dispatcher would cost as much as a small kernel.
#pragma once

#include <pybind11/pybind11.h>

#include <span>

namespace needle {

namespace py = pybind11;

using Arguments = std::span<PyObject* const>;

// Valid for as long as the tuple is.
inline Arguments items(py::handle tuple) {
  return {&PyTuple_GET_ITEM(tuple.ptr(), 0), std::size_t(PyTuple_GET_SIZE(tuple.ptr()))};
}

template <py::object (*function)(py::handle self, Arguments)>
PyObject* translating_errors(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  try {
    return function(self, {arguments, std::size_t(count)}).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <py::object (*function)(py::handle self, Arguments)>
PyMethodDef fastcall(const char* name) {
  // Python's table has one pointer type for every convention; the flag gives the real one.
  const auto untyped = reinterpret_cast<void (*)()>(translating_errors<function>);
  return {name, reinterpret_cast<PyCFunction>(untyped), METH_FASTCALL, nullptr};
}

}  // namespace needle
