// Turns a kernel call, as Python writes it, into a step. Nothing unchecked gets past here.
#pragma once

#include <pybind11/numpy.h>

#include "../kernels.h"

namespace needle {

namespace py = pybind11;

// The bytes that a view covers, counted from its first element.
struct Extent {
  Index low = 0, high = 0;
  explicit Extent(const View& view);
};

// An ndarray as a view into buffer 0, which starts at address 0.
View view_of(py::handle array, bool written);
Dtype dtype_of(py::handle dtype);

// Reads one array operand of a call.
using ReadView = std::function<View(py::handle operand, bool written)>;

// `arguments` are those of the kernel of that name in backend/protocol.py.
Step plan_call(std::string_view kernel, const py::tuple& arguments, const ReadView& read);
void add_to_chain(Chain& chain, const py::tuple& map_arguments, const ReadView& read);

py::object empty(const py::tuple& shape, const py::dtype& dtype);

}  // namespace needle
