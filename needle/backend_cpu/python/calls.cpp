#include "calls.h"

#include <bit>

#include "../memory.h"

namespace needle {
namespace {

py::handle item(const py::tuple& arguments, std::size_t i) {
  require(i < arguments.size(), "too few arguments for this kernel");
  return PyTuple_GET_ITEM(arguments.ptr(), i);
}

std::string_view text(py::handle name) {
  Py_ssize_t size;
  const char* data = PyUnicode_AsUTF8AndSize(name.ptr(), &size);
  if (!data) throw py::error_already_set();
  return {data, std::size_t(size)};
}

View read_input(py::handle operand, const ReadView& read) {
  const bool is_real = PyFloat_Check(operand.ptr());
  if (!is_real && !PyLong_Check(operand.ptr())) return read(operand, false);
  View view;
  view.kind = View::scalar;
  int too_large = 0;
  if (!is_real) view.value.i64 = PyLong_AsLongLongAndOverflow(operand.ptr(), &too_large);
  view.dtype = is_real || too_large ? f64 : i64;
  if (view.dtype == f64) view.value.f64 = PyFloat_AsDouble(operand.ptr());
  if (PyErr_Occurred()) throw py::error_already_set();
  return view;
}

}  // namespace

Extent::Extent(const View& view) {
  if (view.size() == 0) return;
  high = size_of(view.dtype);
  for (int i = 0; i < view.ndim; ++i)
    (view.strides[i] < 0 ? low : high) += (view.shape[i] - 1) * view.strides[i];
}

Dtype dtype_of(py::handle handle) {
  static const py::handle common[kLaneTypes] = {py::dtype::of<float>().release(),
                                                py::dtype::of<double>().release(),
                                                py::dtype::of<Index>().release()};
  for (int i = 0; i < kLaneTypes; ++i)
    if (handle.is(common[i])) return Dtype(i);
  const auto dtype = py::reinterpret_borrow<py::dtype>(handle);
  const char kind = dtype.kind(), foreign = std::endian::native == std::endian::little ? '>' : '<';
  constexpr char kinds[] = "ffibuiuiuiu";
  for (int i = 0; i < kDtypes && dtype.byteorder() != foreign; ++i)
    if (kind == kinds[i] && dtype.itemsize() == size_of(Dtype(i))) return Dtype(i);
  throw py::type_error("the dtype " + std::string(py::str(dtype)) + " is not supported");
}

View view_of(py::handle handle, bool written) {
  if (!py::isinstance<py::array>(handle)) throw py::type_error("an operand must be an ndarray");
  const auto* array = py::detail::array_proxy(handle.ptr());
  require(array->nd <= kMaxAxes, "an array may have at most 16 axes");
  require(array->flags & py::detail::npy_api::NPY_ARRAY_ALIGNED_, "an array is not aligned");
  require(!written || array->flags & py::detail::npy_api::NPY_ARRAY_WRITEABLE_,
          "cannot write to a read-only array");
  View view;
  view.dtype = dtype_of(array->descr);
  view.offset = reinterpret_cast<std::intptr_t>(array->data);
  view.ndim = array->nd;
  for (int i = 0; i < view.ndim; ++i) view.shape[i] = array->dimensions[i];
  const bool empty = view.size() == 0;  // a stride that is never taken can be anything in numpy
  for (int i = 0; i < view.ndim; ++i)
    view.strides[i] = view.shape[i] > 1 && !empty ? array->strides[i] : 0;
  return view;
}

void add_to_chain(Chain& chain, const py::tuple& arguments, const ReadView& read) {
  const int count = int(arguments.size()) - 1;
  require(count <= kMaxOperands, "map: too many inputs");
  View operands[kMaxOperands];
  operands[0] = read(item(arguments, 1), true);
  for (int i = 1; i < count; ++i) operands[i] = read_input(item(arguments, i + 1), read);
  chain.add(text(item(arguments, 0)), operands, count);
}

Step plan_call(std::string_view kernel, const py::tuple& arguments, const ReadView& read) {
  auto array = [&](std::size_t i, bool written) {
    View view = read(item(arguments, i), written);
    require(view.kind == View::memory, "only a map can work on a scratch tile");
    return view;
  };
  auto out = [&](std::size_t i) { return array(i, true); };
  auto in = [&](std::size_t i) { return array(i, false); };
  auto rest = [&](std::size_t first) {
    std::vector<View> views;
    for (std::size_t i = first; i < arguments.size(); ++i) views.push_back(in(i));
    return views;
  };
  auto op = [&] { return text(item(arguments, 0)); };

  if (kernel == "map") {
    Chain chain;
    add_to_chain(chain, arguments, read);
    return plan_map(std::move(chain));
  }
  if (kernel == "matmul") return plan_matmul(out(0), in(1), in(2), {}, true);
  if (kernel == "reduce") return plan_reduce(op(), out(1), in(2));
  if (kernel == "gather") return plan_gather(out(0), in(1), rest(2));
  if (kernel == "scatter") return plan_scatter(op(), out(1), in(2), rest(3));
  if (kernel == "softmax_loss") return plan_softmax_loss(out(0), out(1), in(2), in(3));
  require(kernel == "random", "no such kernel");
  return plan_random(out(0), in(1));
}

py::object empty(const py::tuple& shape, const py::dtype& dtype) {
  require(shape.size() <= kMaxAxes, "an array may have at most 16 axes");
  Py_intptr_t sizes[kMaxAxes];
  double bytes = size_of(dtype_of(dtype));
  for (std::size_t i = 0; i < shape.size(); ++i) {
    sizes[i] = PyNumber_AsSsize_t(item(shape, i).ptr(), PyExc_OverflowError);
    if (PyErr_Occurred()) throw py::error_already_set();
    require(sizes[i] >= 0, "negative dimensions are not allowed");
    bytes *= sizes[i];
  }
  void* data = bytes < 0x1p52 ? allocate(bytes) : nullptr;
  if (!data) {
    PyErr_Format(PyExc_MemoryError, "cannot allocate an array of shape %R and dtype %S",
                 shape.ptr(), dtype.ptr());
    throw py::error_already_set();
  }
  py::capsule owner(data, nullptr,
                    [](PyObject* self) { release(PyCapsule_GetPointer(self, nullptr)); });
  // py::array's own constructor builds two vectors, which would double the cost of this call.
  const auto& numpy = py::detail::npy_api::get();
  auto array = py::reinterpret_steal<py::object>(
      numpy.PyArray_NewFromDescr_(numpy.PyArray_Type_, dtype.inc_ref().ptr(), shape.size(), sizes,
                                  nullptr, data, numpy.NPY_ARRAY_WRITEABLE_, nullptr));
  if (!array || numpy.PyArray_SetBaseObject_(array.ptr(), owner.release().ptr()) < 0)
    throw py::error_already_set();
  return array;
}

}  // namespace needle
