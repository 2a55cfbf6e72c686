#include "arrays.h"

// Whichever numpy supplies the headers, the module loads on every one from 2.0 on.
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include "../memory.h"

namespace needle {
namespace {

constexpr double kMaxBytes = 0x1p52;  // far beyond any memory, and still exact in a double
constexpr int kImageAxes = 4;         // from here up, a result keeps its input's order in memory

PyArrayObject* as_array(py::handle array) { return reinterpret_cast<PyArrayObject*>(array.ptr()); }
PyArray_Descr* as_descr(py::handle dtype) { return reinterpret_cast<PyArray_Descr*>(dtype.ptr()); }

// Null strides mean C order.
py::object wrap(char* data, py::handle dtype, int ndim, const npy_intp* shape,
                const npy_intp* strides, int flags, py::handle owner) {
  // Both of numpy's functions take over a reference: to the dtype, and to the owner.
  py::object array = checked(PyArray_NewFromDescr(&PyArray_Type, as_descr(dtype.inc_ref()), ndim,
                                                  shape, strides, data, flags, nullptr));
  if (PyArray_SetBaseObject(as_array(array), owner.inc_ref().ptr()) < 0)
    throw py::error_already_set();
  return array;
}

py::object allocate_array(int ndim, const npy_intp* sizes, py::handle dtype) {
  double bytes = size_of(dtype_of(dtype));
  for (int i = 0; i < ndim; ++i) bytes *= sizes[i];
  void* data = bytes < kMaxBytes ? allocate(bytes) : nullptr;
  if (!data) {
    const py::object shape = checked(PyArray_IntTupleFromIntp(ndim, sizes));
    PyErr_Format(PyExc_MemoryError, "cannot allocate an array of shape %R and dtype %S",
                 shape.ptr(), dtype.ptr());
    throw py::error_already_set();
  }
  const py::capsule owner(data, nullptr,
                          [](PyObject* self) { release(PyCapsule_GetPointer(self, nullptr)); });
  return wrap(static_cast<char*>(data), dtype, ndim, sizes, nullptr, NPY_ARRAY_WRITEABLE, owner);
}

bool broadcasts_to(PyArrayObject* array, PyArrayObject* model) {
  const int skipped = PyArray_NDIM(model) - PyArray_NDIM(array);
  for (int i = 0; skipped >= 0 && i < PyArray_NDIM(array); ++i)
    if (PyArray_DIM(array, i) != 1 && PyArray_DIM(array, i) != PyArray_DIM(model, skipped + i))
      return false;
  return skipped >= 0;
}

// Whether these are whole (n, c, h, w) images that lie as (n, h, w, c), as a convolution's do.
bool is_channels_last(PyArrayObject* array) {
  if (PyArray_NDIM(array) != kImageAxes) return false;
  npy_intp stride = PyArray_ITEMSIZE(array);
  for (int axis : {1, 3, 2, 0}) {
    const npy_intp size = PyArray_DIM(array, axis), own = PyArray_STRIDE(array, axis);
    if (own == 0 || (size != 1 && own != stride)) return false;
    stride *= size;
  }
  return true;
}

py::object allocate_channels_last(PyArrayObject* model, py::handle dtype) {
  const npy_intp *shape = PyArray_DIMS(model), sizes[] = {shape[0], shape[2], shape[3], shape[1]};
  const py::object owner = allocate_array(kImageAxes, sizes, dtype);
  const npy_intp* steps = PyArray_STRIDES(as_array(owner));
  const npy_intp strides[] = {steps[0], steps[3], steps[1], steps[2]};
  return wrap(PyArray_BYTES(as_array(owner)), dtype, kImageAxes, shape, strides,
              NPY_ARRAY_WRITEABLE, owner);
}

Dtype read_dtype(PyArray_Descr* descr) {
  constexpr char kinds[] = "ffibuiuiuiu";  // numpy's letter for each Dtype
  for (int i = 0; i < kDtypes && PyArray_ISNBO(descr->byteorder); ++i)
    if (descr->kind == kinds[i] && PyDataType_ELSIZE(descr) == size_of(Dtype(i))) return Dtype(i);
  throw py::type_error("the dtype " + std::string(py::str(reinterpret_cast<PyObject*>(descr))) +
                       " is not supported");
}

}  // namespace

void import_numpy() {
  if (PyArray_ImportNumPyAPI() < 0) throw py::error_already_set();
}

bool is_plain_array(py::handle object) {
  return PyArray_CheckExact(object.ptr()) && PyArray_ISBEHAVED_RO(as_array(object));
}

Dtype dtype_of(py::handle dtype) {
  if (!PyArray_DescrCheck(dtype.ptr())) throw py::type_error("a dtype must be a numpy dtype");
  return read_dtype(as_descr(dtype));
}

View view_of(py::handle handle, bool written) {
  if (!PyArray_Check(handle.ptr())) throw py::type_error("an operand must be an ndarray");
  PyArrayObject* array = as_array(handle);
  require(PyArray_NDIM(array) <= kMaxAxes, "an array may have at most 16 axes");
  require(PyArray_ISALIGNED(array), "an array is not aligned");
  require(!written || PyArray_ISWRITEABLE(array), "cannot write to a read-only array");
  View view;
  view.dtype = read_dtype(PyArray_DESCR(array));
  view.offset = reinterpret_cast<std::intptr_t>(PyArray_DATA(array));
  view.ndim = PyArray_NDIM(array);
  bool empty = false;
  for (int i = 0; i < view.ndim; ++i) {
    view.shape[i] = PyArray_DIM(array, i);
    empty |= view.shape[i] == 0;
  }
  for (int i = 0; i < view.ndim; ++i)  // a stride that is never taken can be anything in numpy
    view.strides[i] = view.shape[i] > 1 && !empty ? PyArray_STRIDE(array, i) : 0;
  return view;
}

py::bytes layout_key(std::span<PyObject* const> arrays) {
  std::vector<npy_intp> key;
  key.reserve(8 * arrays.size());
  for (py::handle handle : arrays) {
    if (!PyArray_Check(handle.ptr())) throw py::type_error("an operand must be an ndarray");
    PyArrayObject* array = as_array(handle);
    const int ndim = PyArray_NDIM(array);
    key.push_back(ndim * kDtypes + read_dtype(PyArray_DESCR(array)));
    for (int i = 0; i < ndim; ++i)
      key.push_back(PyArray_DIM(array, i)), key.push_back(PyArray_STRIDE(array, i));
  }
  return {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(npy_intp)};
}

py::object array_of(const View& view, py::handle dtype, char* data, py::handle owner) {
  if (dtype_of(dtype) != view.dtype) throw py::type_error("the dtype is not the view's");
  npy_intp shape[kMaxAxes], strides[kMaxAxes];
  std::copy_n(view.shape, view.ndim, shape);
  std::copy_n(view.strides, view.ndim, strides);
  const int flags = PyArray_FLAGS(as_array(owner)) & NPY_ARRAY_WRITEABLE;
  return wrap(data, dtype, view.ndim, shape, strides, flags, owner);
}

py::object new_array(py::handle shape, py::handle dtype) {
  if (!PyTuple_Check(shape.ptr())) throw py::type_error("a shape must be a tuple");
  const Py_ssize_t ndim = PyTuple_GET_SIZE(shape.ptr());
  require(ndim <= kMaxAxes, "an array may have at most 16 axes");
  npy_intp sizes[kMaxAxes];
  for (int i = 0; i < ndim; ++i) {
    sizes[i] = PyNumber_AsSsize_t(PyTuple_GET_ITEM(shape.ptr(), i), PyExc_OverflowError);
    if (sizes[i] == -1 && PyErr_Occurred()) throw py::error_already_set();
    require(sizes[i] >= 0, "negative dimensions are not allowed");
  }
  return allocate_array(ndim, sizes, dtype);
}

py::handle widest_float(std::span<PyObject* const> operands) {
  PyArrayObject* widest = nullptr;
  for (py::handle x : operands)
    if (PyArray_Check(x.ptr()) && PyArray_ISFLOAT(as_array(x)))
      if (!widest || PyArray_ITEMSIZE(as_array(x)) > PyArray_ITEMSIZE(widest)) widest = as_array(x);
  return widest ? reinterpret_cast<PyObject*>(PyArray_DESCR(widest)) : nullptr;
}

py::object new_array_like(std::span<PyObject* const> operands, py::handle dtype) {
  PyArrayObject* model = nullptr;
  for (py::handle x : operands)
    if (PyArray_Check(x.ptr()) && (!model || !broadcasts_to(as_array(x), model)))
      model = as_array(x);
  for (py::handle x : operands)
    if (PyArray_Check(x.ptr()) && !broadcasts_to(as_array(x), model)) return {};
  if (!model) return {};
  if (PyArray_NDIM(model) < kImageAxes || PyArray_IS_C_CONTIGUOUS(model))
    return allocate_array(PyArray_NDIM(model), PyArray_DIMS(model), dtype);
  return is_channels_last(model) ? allocate_channels_last(model, dtype) : py::object();
}

}  // namespace needle
