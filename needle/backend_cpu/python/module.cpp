// The extension module.
#include <pybind11/stl.h>

#include "../matmul.h"
#include "../threads.h"
#include "fast_path.h"
#include "guard.h"
#include "program.h"
#include "signals.h"

namespace needle {
namespace {

const ReadView read_array = view_of;

template <class Run>
py::object run_now(double work, const Run& run) {
  const std::intptr_t origin = 0;
  if (work < kWorkWorthReleasingGil) {
    run(&origin);
  } else {
    py::gil_scoped_release released;
    run_interruptibly(work, run, &origin);
  }
  return py::none();
}

py::object map(py::handle, Arguments arguments) {
  Map maps[] = {read_map(arguments, read_array)};
  const Tiling tiling = plan_tiles(maps);
  return run_now(work_of(maps), [&](Bases bases) { run_elementwise(maps, tiling, bases); });
}

// The fast paths of Device.apply_as, and without its dtype, of Device.apply. In Python, the rules
// for dtypes and layouts take longer than a small array's arithmetic. `general` takes the rest.
template <bool kHasDtype>
py::object apply(py::handle general, Arguments arguments) {
  require(arguments.size() >= 2 + kHasDtype && arguments.size() <= kMaxOperands + kHasDtype,
          "apply: takes an op and inputs");
  const Arguments inputs = arguments.subspan(1 + kHasDtype);
  const py::handle dtype = kHasDtype ? py::handle(arguments[0]) : widest_float(inputs);
  const py::object out = dtype ? new_array_like(inputs, dtype) : py::object();
  if (!out)
    return checked(PyObject_Vectorcall(general.ptr(), arguments.data(), arguments.size(), nullptr));
  PyObject* with_out[1 + kMaxOperands] = {arguments[kHasDtype], out.ptr()};
  std::copy(inputs.begin(), inputs.end(), with_out + 2);
  map({}, {with_out, inputs.size() + 2});
  return out;
}

py::object with_fast_path(const py::function& general, bool has_dtype) {
  static PyMethodDef definitions[] = {fastcall<apply<false>>("apply"),
                                      fastcall<apply<true>>("apply_as")};
  return checked(PyCFunction_New(&definitions[has_dtype], general.ptr()));
}

Matmul read_matmul(Arguments arguments) {
  require(arguments.size() == 3 || arguments.size() == 4, "matmul: takes out, a, b and bfloat16");
  return {view_of(arguments[0], true), view_of(arguments[1], false), view_of(arguments[2], false),
          arguments.size() == 4 && arguments[3] == Py_True};
}

py::object matmul(py::handle, Arguments arguments) {
  const Matmul plan = read_matmul(arguments);
  return run_now(plan.work(), plan);
}

// Returns the method that matmul would use, and into how many slices it would cut each sum.
py::object matmul_method(py::handle, Arguments arguments) {
  const Matmul plan = read_matmul(arguments);
  return py::make_tuple(plan.method_name(), plan.slice_count());
}

template <const char* kKernel>
py::object call(py::handle, Arguments arguments) {
  const Step step = plan_call(kKernel, arguments, read_array);
  return run_now(step.work, step.run);
}

constexpr char kReduce[] = "reduce", kGather[] = "gather", kScatter[] = "scatter",
               kSoftmaxLoss[] = "softmax_loss", kRandom[] = "random";

py::object empty(py::handle, Arguments arguments) {
  require(arguments.size() == 2, "empty: takes a shape and a dtype");
  return new_array(arguments[0], arguments[1]);
}

py::object address(py::handle, Arguments arguments) {
  require(arguments.size() == 1, "address: takes an array");
  return py::int_(view_of(arguments[0], false).offset);
}

// The GIL is held throughout, so threads may share a state.
template <class... Settings>
auto with_arrays(void (*draw)(const View&, TwisterState&, Settings...)) {
  return [draw](py::handle out, py::handle state, Settings... settings) {
    const View words = view_of(state, true);
    require(words.dtype == u32 && words.ndim == 1 && words.strides[0] == sizeof(Word) &&
                words.size() == TwisterState::kWords + 1,
            "draw: a state is 625 contiguous words");
    draw(view_of(out, true), *reinterpret_cast<TwisterState*>(words.offset), settings...);
  };
}

py::object layouts(py::handle, Arguments arguments) { return layout_key(arguments); }

// Calls its first argument with the others, unseen by any trace function and so at full speed.
py::object call_untraced(py::handle, Arguments arguments) {
  require(!arguments.empty(), "call_untraced: takes a function and its arguments");
  PyThreadState* thread = PyThreadState_Get();
  PyThreadState_EnterTracing(thread);
  PyObject* result =
      PyObject_Vectorcall(arguments[0], arguments.data() + 1, arguments.size() - 1, nullptr);
  PyThreadState_LeaveTracing(thread);
  return checked(result);
}

py::object run_program(py::handle capsule, Arguments arguments) {
  require(arguments.size() == 2, "program: takes a tuple of arrays, and a list or None");
  const auto* program = static_cast<Program*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  return program->run(arguments[0], arguments[1]);
}

// A program reaches Python as a function that is bound to a capsule. Python code could make an
// instance of a bound class without running its constructor.
py::object plan(const py::sequence& buffers, const py::sequence& steps) {
  static PyMethodDef definition = fastcall<run_program>("program");
  const py::capsule owner(new Program(buffers, steps),
                          [](void* program) { delete static_cast<Program*>(program); });
  return checked(PyCFunction_New(&definition, owner.ptr()));
}

PyMethodDef fast_functions[] = {
    fastcall<empty>("empty"),
    fastcall<map>("map"),
    fastcall<matmul>("matmul"),
    fastcall<call<kReduce>>(kReduce),
    fastcall<call<kGather>>(kGather),
    fastcall<call<kScatter>>(kScatter),
    fastcall<call<kSoftmaxLoss>>(kSoftmaxLoss),
    fastcall<call<kRandom>>(kRandom),
    fastcall<matmul_method>("matmul_method"),
    fastcall<address>("address"),
    fastcall<layouts>("layouts"),
    fastcall<check_guards>("check_guards"),
    fastcall<check_preconditions>("check_preconditions"),
    fastcall<call_untraced>("call_untraced"),
    {},
};

}  // namespace

PYBIND11_MODULE(_native, module) {
  import_numpy();
  if (PyModule_AddFunctions(module.ptr(), fast_functions) < 0) throw py::error_already_set();

  module.def("with_fast_path", with_fast_path);
  module.def("plan", plan);
  module.def("make_guard", make_guard);

  module.def("draw_uniform", with_arrays(draw_uniform));
  module.def("draw_normal", with_arrays(draw_normal));
  module.def("draw_integers", with_arrays(draw_integers));
  module.def("draw_bernoulli", with_arrays(draw_bernoulli));
  module.def("draw_permutation", with_arrays(draw_permutation));

  module.def("instruction_sets", instruction_sets);
  module.def("use_loops", [](const std::string& instruction_set, const py::capsule& table) {
    use_loops(instruction_set, table.name() ? table.name() : "", table.get_pointer<Loops>());
  });
  module.def("get_num_threads", thread_count);
  module.def("set_num_threads", set_thread_count);
}

}  // namespace needle
