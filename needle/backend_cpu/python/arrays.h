// Between ndarrays and views: all that the extension knows of numpy.
#pragma once

#include <pybind11/pybind11.h>

#include <span>

#include "../view.h"

namespace needle {

namespace py = pybind11;

// Takes over the result of a function of Python's C API, or throws the error that it set.
inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Must be called before the rest.
void import_numpy();

// An ndarray of no subclass, which is aligned and in this machine's byte order.
bool is_plain_array(py::handle object);

Dtype dtype_of(py::handle dtype);

// An ndarray as a view into buffer 0, which starts at address 0.
View view_of(py::handle array, bool written);

// Equal only for arrays of the same shapes, strides and dtypes.
py::bytes layout_key(std::span<PyObject* const> arrays);

// An ndarray over `data`, which belongs to the ndarray `owner` and is as writable as that is.
py::object array_of(const View& view, py::handle dtype, char* data, py::handle owner);

// A C-contiguous ndarray, in memory from `allocate`.
py::object new_array(py::handle shape, py::handle dtype);

// Among operands that are arrays and numbers: the dtype of the widest array of floats, or null.
py::handle widest_float(std::span<PyObject* const> operands);

// Room for an elementwise result, laid out as Device.empty_like would. Null unless the operands all
// broadcast to one of them, whose order in memory is plain, or a convolution's.
py::object new_array_like(std::span<PyObject* const> operands, py::handle dtype);

}  // namespace needle
