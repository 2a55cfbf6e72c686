#include "calls.h"

namespace needle {
namespace {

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

View read_stored(py::handle operand, bool written, const ReadView& read) {
  View view = read(operand, written);
  require(view.kind == View::memory, "only a map can work on a scratch tile");
  return view;
}

Map read_map(Arguments arguments, const ReadView& read) {
  require(arguments.size() >= 2, "map: needs an op and an output");
  require(arguments.size() <= 1 + kMaxOperands, "map: too many inputs");
  Map map;
  map.views[map.count++] = read(arguments[1], true);
  for (py::handle input : arguments.subspan(2)) map.views[map.count++] = read_input(input, read);
  map.plan(text(arguments[0]));
  return map;
}

Step plan_call(std::string_view kernel, Arguments arguments, const ReadView& read, bool in_loop) {
  auto item = [&](std::size_t i) {
    require(i < arguments.size(), "too few arguments for this kernel");
    return arguments[i];
  };
  auto op = [&] { return text(item(0)); };
  auto out = [&](std::size_t i) { return read_stored(item(i), true, read); };
  auto in = [&](std::size_t i) { return read_stored(item(i), false, read); };
  auto rest = [&](std::size_t first) {
    std::vector<View> views;
    for (std::size_t i = first; i < arguments.size(); ++i) views.push_back(in(i));
    return views;
  };

  if (kernel == "reduce") return plan_reduce(op(), out(1), in(2), in_loop);
  if (kernel == "gather") return plan_gather(out(0), in(1), rest(2));
  if (kernel == "scatter") return plan_scatter(op(), out(1), in(2), rest(3));
  if (kernel == "softmax_loss") return plan_softmax_loss(out(0), out(1), in(2), in(3));
  require(kernel == "random", "no such kernel");
  return plan_random(out(0), in(1));
}

}  // namespace needle
