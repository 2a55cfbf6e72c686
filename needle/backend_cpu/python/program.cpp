#include "program.h"

#include <chrono>
#include <cmath>

#include "../matmul.h"
#include "signals.h"

namespace needle {
namespace {

constexpr double kMaxExtent = 0x1p52;  // far beyond any memory, and far from overflowing an Index

template <class T>
T as(py::handle object) {
  if (!py::isinstance<T>(object))
    throw py::type_error(std::string("program: unexpected ") + Py_TYPE(object.ptr())->tp_name);
  return py::reinterpret_borrow<T>(object);
}

py::tuple tuple_field(py::handle record, const char* name) {
  return as<py::tuple>(py::getattr(record, name));
}

// The fields that a Ref and a Tile share.
View read_shape_and_dtype(py::handle record) {
  const py::tuple shape = tuple_field(record, "shape");
  require(shape.size() <= kMaxAxes, "program: too many axes");
  View view;
  view.dtype = dtype_of(py::getattr(record, "dtype"));
  view.ndim = shape.size();
  double elements = 1;
  for (int i = 0; i < view.ndim; ++i) {
    view.shape[i] = shape[i].cast<Index>(), view.strides[i] = 0;
    require(view.shape[i] >= 0, "program: negative size");
    elements *= std::max<Index>(view.shape[i], 1);
  }
  require(elements < kMaxExtent, "program: an operand is too large");
  return view;
}

View read_tile(py::handle tile) {
  View view = read_shape_and_dtype(tile);
  view.kind = View::tile, view.slot = tile.attr("number").cast<int>();
  require(view.slot >= 0 && view.slot < kMaxTiles, "program: no such scratch tile");
  return view;
}

View read_ref(py::handle ref) {
  View view = read_shape_and_dtype(ref);
  view.slot = ref.attr("buffer").cast<int>();
  view.offset = ref.attr("offset").cast<Index>();
  const py::tuple strides = tuple_field(ref, "strides");
  require(strides.size() == std::size_t(view.ndim), "program: each axis needs one stride");
  double reach = std::abs(double(view.offset));
  bool aligned = view.offset % size_of(view.dtype) == 0;
  for (int i = 0; i < view.ndim; ++i) {
    if (view.shape[i] > 1) view.strides[i] = strides[i].cast<Index>();
    reach += std::abs(double(view.strides[i])) * view.shape[i];
    aligned &= view.strides[i] % size_of(view.dtype) == 0;
  }
  require(reach < kMaxExtent, "program: an operand is too large");
  require(aligned, "program: an operand is not aligned");
  return view;
}

}  // namespace

Extent::Extent(const View& view) {
  if (view.size() == 0) return;
  high = size_of(view.dtype);
  for (int i = 0; i < view.ndim; ++i)
    (view.strides[i] < 0 ? low : high) += (view.shape[i] - 1) * view.strides[i];
}

// Reads the records of backend/steps.py, and checks that each operand stays inside its buffer.
class Program::Planner {
 public:
  explicit Planner(std::vector<Buffer>& buffers, Index iterations = 1)
      : buffers_(buffers), iterations_(iterations) {}

  std::size_t position = 0;  // in the program, of the step that is being read

  Buffer buffer(py::handle record) const {
    expect(record, "Buffer");
    const py::object ref = record.attr("layout");
    expect(ref, "Ref");
    const View layout = read_ref(ref);
    return {layout, Extent(layout), record.attr("written").cast<bool>()};
  }

  std::variant<Step, Callback> step(py::handle record) const {
    if (is(record, "FusedElementwise")) return plan_elementwise(maps(record, "maps"));
    if (is(record, "Unrolled")) {
      require(iterations_ == 1, "program: a loop's maps cannot be unrolled");
      return plan_unrolled(maps(record, "maps"));
    }
    if (is(record, "Product")) return product(record);
    if (is(record, "Callback")) return callback(record);
    if (is(record, "Loop")) return loop(record);
    expect(record, "Call");
    return plan_call(kernel(record), items(tuple_field(record, "args")), read_, iterations_ > 1);
  }

 private:
  bool is(py::handle record, const char* type) const {
    return py::isinstance(record, records_.attr(type));
  }

  void expect(py::handle record, const char* type) const {
    if (!is(record, type))
      throw py::type_error(std::string("program: expected a ") + type + ", not " +
                           Py_TYPE(record.ptr())->tp_name);
  }

  static std::string kernel(py::handle call) { return call.attr("kernel").cast<std::string>(); }

  View operand(py::handle record, bool written) const {
    if (is(record, "Tile")) return read_tile(record);
    expect(record, "Ref");
    const View view = read_ref(record);
    require(std::size_t(view.slot) < buffers_.size(), "program: no such buffer");
    Buffer& buffer = buffers_[view.slot];
    const Extent extent(view);
    require(view.size() == 0 || (view.offset + extent.low >= buffer.extent.low &&
                                 view.offset + extent.high <= buffer.extent.high),
            "program: an operand leaves its buffer");
    require(size_of(view.dtype) <= size_of(buffer.layout.dtype),
            "program: an operand is not aligned");
    require(buffer.written || !written, "program: writes to a buffer that is only read");
    if (written) buffer.first_writer = std::min(buffer.first_writer, position);
    return view;
  }

  View output(py::handle record, const char* field) const {
    return read_stored(py::getattr(record, field), true, read_);
  }

  View input(py::handle record, const char* field) const {
    return read_stored(py::getattr(record, field), false, read_);
  }

  std::vector<Map> maps(py::handle record, const char* field) const {
    const py::tuple calls = tuple_field(record, field);
    std::vector<Map> result;
    result.reserve(calls.size());
    for (py::handle call : calls) {
      expect(call, "Call");
      require(kernel(call) == "map", "program: only maps can be fused");
      result.push_back(read_map(items(tuple_field(call, "args")), read_));
    }
    chain_arithmetic(result);
    return result;
  }

  Step product(py::handle record) const {
    Matmul plan(output(record, "out"), input(record, "a"), input(record, "b"),
                record.attr("bfloat16").cast<bool>(), iterations_);
    std::vector<Map> epilogue = maps(record, "epilogue");
    const bool stored = record.attr("stored").cast<bool>();
    if (const py::object sgd_update = record.attr("sgd_update"); sgd_update.is_none()) {
      plan.set_epilogue(std::move(epilogue), stored);
    } else {
      expect(sgd_update, "SgdUpdate");
      require(epilogue.empty() && !stored, "program: an SGD update must be a product's only use");
      plan.set_epilogue({output(sgd_update, "weights"), input(sgd_update, "lr")});
    }
    const double work = plan.work();
    return {std::move(plan), work};
  }

  Step loop(py::handle record) const {
    const Index iterations = record.attr("iterations").cast<Index>();
    require(iterations_ == 1 && iterations > 1,
            "program: a loop needs at least two iterations, and cannot be nested");
    std::vector<View> parts;
    std::vector<Buffer> inner;
    auto add_row = [&](Dtype dtype, Index length, bool written) {
      View row;
      row.dtype = dtype, row.ndim = 1, row.shape[0] = length, row.strides[0] = size_of(dtype);
      inner.push_back({row, Extent(row), written});
    };
    for (py::handle buffer : tuple_field(record, "parts")) {
      const bool written = buffer.attr("written").cast<bool>();
      const View& rows = parts.emplace_back(read_stored(buffer.attr("layout"), written, read_));
      require(rows.ndim == 2 && rows.shape[0] == iterations &&
                  (rows.shape[1] == 1 || rows.strides[1] == size_of(rows.dtype)),
              "program: a loop's part needs a contiguous row for each iteration");
      add_row(rows.dtype, rows.shape[1], written);
    }
    const Index local_bytes = record.attr("local_bytes").cast<Index>();
    require(local_bytes >= 0 && local_bytes < kMaxExtent, "program: an operand is too large");
    add_row(f64, local_bytes / 8, true);

    const Planner planner(inner, iterations);
    std::vector<Step> steps;
    for (py::handle step : tuple_field(record, "steps")) {
      require(!is(step, "Callback"), "program: a loop cannot call Python");
      steps.push_back(std::get<Step>(planner.step(step)));
    }
    return plan_loop(iterations, std::move(parts), local_bytes, std::move(steps));
  }

  Callback callback(py::handle record) const {
    Callback result{record.attr("function"), {}};
    auto add = [&](py::handle ref, bool written) {
      const View view = read_stored(ref, written, read_);
      result.operands.emplace_back(view, py::getattr(ref, "dtype"));
    };
    for (py::handle ref : tuple_field(record, "outputs")) add(ref, true);
    for (py::handle ref : tuple_field(record, "inputs")) add(ref, false);
    return result;
  }

  std::vector<Buffer>& buffers_;
  const Index iterations_;  // of the loop that the steps are in
  const py::module_ records_ = py::module_::import("needle.backend.steps");
  const ReadView read_ = [this](py::handle record, bool written) {
    return operand(record, written);
  };
};

Program::Program(const py::sequence& buffers, const py::sequence& steps) {
  Planner planner(buffers_);
  for (py::handle record : py::tuple(buffers)) {
    const Buffer& buffer = buffers_.emplace_back(planner.buffer(record));
    if (record.attr("is_allocated").cast<bool>()) {
      const Index bytes = buffer.layout.size() * size_of(buffer.layout.dtype);
      require(buffer.extent.low == 0 && buffer.extent.high <= bytes,
              "program: an allocated buffer must be contiguous");
      const py::object layout = record.attr("layout");
      allocations_.emplace_back(tuple_field(layout, "shape"), layout.attr("dtype"));
    } else {
      require(allocations_.empty(), "program: the allocated buffers must come last");
      if (buffer.extent.high) by_address_.push_back(buffers_.size() - 1);
    }
  }
  for (py::handle record : py::tuple(steps)) {
    planner.position = steps_.size();
    steps_.push_back(planner.step(record));
    if (const Step* step = std::get_if<Step>(&steps_.back())) work_ += step->work;
  }
  for (std::size_t i = 0; i < buffers_.size() - allocations_.size(); ++i)
    first_visible_write_ = std::min(first_visible_write_, buffers_[i].first_writer);
}

bool Program::bind(Arguments arrays, std::intptr_t* bases) const {
  require(arrays.size() + allocations_.size() == buffers_.size(),
          "program: wrong number of arrays");
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const auto& [layout, extent, written, first_writer] = buffers_[i];
    const View given = view_of(arrays[i], written);
    if (given.dtype != layout.dtype || given.ndim != layout.ndim) return false;
    for (int axis = 0; axis < given.ndim; ++axis)
      if (given.shape[axis] != layout.shape[axis] || given.strides[axis] != layout.strides[axis])
        return false;
    bases[i] = given.offset;
  }
  auto starts_lower = [&](int i, int j) {
    return bases[i] + buffers_[i].extent.low < bases[j] + buffers_[j].extent.low;
  };
  if (!std::is_sorted(by_address_.begin(), by_address_.end(), starts_lower))
    std::sort(by_address_.begin(), by_address_.end(), starts_lower);
  Index covered = 0, covered_by_writes = 0;
  for (int i : by_address_) {
    const auto& [layout, extent, written, first_writer] = buffers_[i];
    if (bases[i] + extent.low < (written ? covered : covered_by_writes)) return false;
    covered = std::max(covered, bases[i] + extent.high);
    if (written) covered_by_writes = bases[i] + extent.high;
  }
  return true;
}

void Program::call_back(const Callback& callback, Arguments arrays, Bases bases) const {
  py::gil_scoped_acquire gil;
  py::tuple views(callback.operands.size());
  for (std::size_t i = 0; i < views.size(); ++i) {
    const auto& [view, dtype] = callback.operands[i];
    views[i] = array_of(view, dtype, view.data(bases), arrays[view.slot]);
  }
  callback.function(*views);
}

py::object Program::run(py::handle given, py::handle seconds) const {
  using Clock = std::chrono::steady_clock;
  const Arguments listed = items(as<py::tuple>(given));
  std::vector<std::intptr_t> bases(buffers_.size());
  if (!bind(listed, bases.data())) return py::none();
  // Each run gets its own, so that runs can overlap and an idle program holds no memory.
  const py::tuple all(buffers_.size());
  for (std::size_t i = 0; i < listed.size(); ++i)
    PyTuple_SET_ITEM(all.ptr(), i, Py_NewRef(listed[i]));
  for (std::size_t i = listed.size(); const auto& [shape, dtype] : allocations_) {
    py::object array = new_array(shape, dtype);
    bases[i] = view_of(array, true).offset;
    PyTuple_SET_ITEM(all.ptr(), i++, array.release().ptr());
  }
  const Arguments arrays = items(all);
  std::vector<double> times;
  const bool timed = !seconds.is_none();
  const std::size_t interruptible = work_ < kWorkBetweenSignalChecks ? 0 : first_visible_write_;
  {
    std::optional<py::gil_scoped_release> released;
    if (work_ >= kWorkWorthReleasingGil) released.emplace();
    double work = 0;
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      const auto start = timed ? Clock::now() : Clock::time_point{};
      const Step* step = std::get_if<Step>(&steps_[i]);
      if (!step) {
        call_back(std::get<Callback>(steps_[i]), arrays, bases.data());
      } else if (i < interruptible) {
        run_interruptibly(step->work, step->run, bases.data());
        work += step->work;
      } else {
        step->run(bases.data());
      }
      if (timed) times.push_back(std::chrono::duration<double>(Clock::now() - start).count());
      if (work > kWorkBetweenSignalChecks) {
        work = 0;
        check_signals();
      }
    }
  }
  for (double time : times) as<py::list>(seconds).append(time);
  return all;
}

}  // namespace needle
