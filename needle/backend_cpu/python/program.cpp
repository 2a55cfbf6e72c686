#include "program.h"

#include <chrono>
#include <cmath>

namespace needle {
namespace {

constexpr double kWorkBetweenSignalChecks = 1e8;

template <class T>
T as(py::handle object) {
  if (!py::isinstance<T>(object)) throw py::type_error("program: malformed description");
  return py::reinterpret_borrow<T>(object);
}

View parse(py::handle description) {
  const auto fields = as<py::tuple>(description);
  const auto shape = as<py::tuple>(fields[2]), strides = as<py::tuple>(fields[3]);
  require(shape.size() <= kMaxAxes && strides.size() == shape.size(), "program: bad axes");
  View view;
  view.slot = fields[0].cast<int>();
  view.offset = fields[1].cast<Index>();
  view.dtype = dtype_of(as<py::dtype>(fields[4]));
  view.ndim = shape.size();
  double elements = 1, reach = std::abs(double(view.offset));
  bool aligned = view.offset % size_of(view.dtype) == 0;
  for (int i = 0; i < view.ndim; ++i) {
    const Index n = view.shape[i] = shape[i].cast<Index>();
    require(n >= 0, "program: negative size");
    view.strides[i] = n > 1 ? strides[i].cast<Index>() : 0;
    elements *= std::max<Index>(n, 1);
    reach += std::abs(double(view.strides[i])) * n;
    aligned &= view.strides[i] % size_of(view.dtype) == 0;
  }
  require(elements < 0x1p52 && reach < 0x1p52, "program: an operand is too large");
  require(aligned, "program: an operand is not aligned");
  return view;
}

}  // namespace

Program::Program(const py::list& buffers, const py::list& groups) {
  for (py::handle buffer : py::tuple(buffers)) {
    const auto fields = as<py::tuple>(buffer);
    const View layout = parse(fields[0]);
    buffers_.push_back({layout, Extent(layout), fields[1].cast<bool>()});
  }
  for (py::handle calls : py::tuple(groups)) groups_.push_back(plan(as<py::list>(calls)));
}

View Program::read(py::handle operand, bool written) const {
  View view = parse(operand);
  if (view.slot < 0) {
    require(view.slot >= -kMaxTiles, "program: too many scratch tiles");
    view.kind = View::tile, view.slot = -1 - view.slot;
    return view;
  }
  require(std::size_t(view.slot) < buffers_.size(), "program: no such buffer");
  const Buffer& buffer = buffers_[view.slot];
  const Extent extent(view);
  require(view.size() == 0 || (view.offset + extent.low >= buffer.extent.low &&
                               view.offset + extent.high <= buffer.extent.high),
          "program: an operand leaves its buffer");
  require(size_of(view.dtype) <= size_of(buffer.layout.dtype),
          "program: an operand is not aligned");
  require(buffer.written || !written, "program: writes to a buffer that is only read");
  return view;
}

Program::Group Program::plan(const py::list& list) const {
  const py::tuple calls(list);
  const ReadView reader = [this](py::handle operand, bool written) {
    return read(operand, written);
  };
  auto kernel = [&](std::size_t i) { return as<py::tuple>(calls[i])[0].cast<std::string>(); };
  auto arguments = [&](std::size_t i) { return as<py::tuple>(as<py::tuple>(calls[i])[1]); };
  auto stored = [&](py::handle operand, bool written) {
    View view = read(operand, written);
    require(view.kind == View::memory, "only a map can work on a scratch tile");
    return view;
  };
  const py::tuple head = arguments(0);

  if (kernel(0) == "call") {
    Callback callback{head[0], {}};
    for (std::size_t i = 1; i < head.size(); ++i)
      callback.operands.emplace_back(stored(head[i], i == 1),
                                     as<py::dtype>(as<py::tuple>(head[i])[4]));
    return {{}, callback};
  }
  if (calls.size() == 1) return {plan_call(kernel(0), head, reader), {}};

  const bool product = kernel(0) == "matmul";
  Chain chain;
  for (std::size_t i = product; i < calls.size(); ++i) {
    require(kernel(i) == "map", "program: only maps can be chained");
    add_to_chain(chain, arguments(i), reader);
  }
  if (!product) return {plan_map(std::move(chain)), {}};
  return {plan_matmul(stored(head[0], true), stored(head[1], false), stored(head[2], false),
                      std::move(chain), head[3].cast<bool>()),
          {}};
}

bool Program::bind(const py::tuple& arrays, std::intptr_t* bases) const {
  require(arrays.size() == buffers_.size(), "program: wrong number of arrays");
  struct Span {
    Index low, high;
    bool written;
  };
  std::vector<Span> spans;
  spans.reserve(buffers_.size());
  for (std::size_t i = 0; i < buffers_.size(); ++i) {
    const auto& [layout, extent, written] = buffers_[i];
    const View given = view_of(PyTuple_GET_ITEM(arrays.ptr(), i), written);
    if (given.dtype != layout.dtype || given.ndim != layout.ndim) return false;
    for (int axis = 0; axis < given.ndim; ++axis)
      if (given.shape[axis] != layout.shape[axis] || given.strides[axis] != layout.strides[axis])
        return false;
    bases[i] = given.offset;
    if (extent.high) spans.push_back({bases[i] + extent.low, bases[i] + extent.high, written});
  }
  std::sort(spans.begin(), spans.end(), [](const Span& a, const Span& b) { return a.low < b.low; });
  Index covered = 0, covered_by_writes = 0;
  for (const Span& span : spans) {
    if (span.low < (span.written ? covered : covered_by_writes)) return false;
    covered = std::max(covered, span.high);
    if (span.written) covered_by_writes = span.high;
  }
  return true;
}

void Program::call_back(const Callback& callback, const py::tuple& arrays, Bases bases) const {
  py::gil_scoped_acquire gil;
  py::tuple views(callback.operands.size());
  for (std::size_t i = 0; i < views.size(); ++i) {
    const auto& [view, dtype] = callback.operands[i];
    views[i] = py::array(dtype, std::vector<Index>(view.shape, view.shape + view.ndim),
                         std::vector<Index>(view.strides, view.strides + view.ndim),
                         view.data(bases), arrays[view.slot]);
  }
  callback.function(*views);
}

bool Program::run(const py::tuple& arrays, const py::object& seconds) const {
  using Clock = std::chrono::steady_clock;
  std::vector<std::intptr_t> bases(buffers_.size());
  if (!bind(arrays, bases.data())) return false;
  std::vector<double> times;
  const bool timed = !seconds.is_none();
  {
    py::gil_scoped_release released;
    double work = 0;
    for (const auto& [step, callback] : groups_) {
      const auto start = timed ? Clock::now() : Clock::time_point{};
      callback.function ? call_back(callback, arrays, bases.data()) : step.run(bases.data());
      if (timed) times.push_back(std::chrono::duration<double>(Clock::now() - start).count());
      if ((work += step.work) > kWorkBetweenSignalChecks) {
        work = 0;
        py::gil_scoped_acquire gil;
        if (PyErr_CheckSignals() != 0) throw py::error_already_set();
      }
    }
  }
  for (double time : times) as<py::list>(seconds).append(time);
  return true;
}

}  // namespace needle
