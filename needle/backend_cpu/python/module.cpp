// The extension module.
#include <pybind11/stl.h>

#include "../threads.h"
#include "guard.h"
#include "program.h"

namespace needle {
namespace {

constexpr double kWorkWorthReleasingGil = 1 << 15;

void run_now(const char* kernel, const py::tuple& arguments) {
  const Step step = plan_call(kernel, arguments, view_of);
  const std::intptr_t origin = 0;
  if (step.work < kWorkWorthReleasingGil) return step.run(&origin);
  py::gil_scoped_release released;
  step.run(&origin);
}

// A program reaches Python as a capsule. Python code could make an instance of a bound class
// without running its constructor.
constexpr char kProgram[] = "needle.Program";

py::capsule plan_program(const py::list& buffers, const py::list& groups) {
  return {new Program(buffers, groups), kProgram, [](void* p) { delete static_cast<Program*>(p); }};
}

bool run_program(const py::capsule& capsule, const py::tuple& arrays, const py::object& seconds) {
  const auto* program = static_cast<Program*>(PyCapsule_GetPointer(capsule.ptr(), kProgram));
  if (!program) throw py::error_already_set();
  return program->run(arrays, seconds);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  dtype_of(py::dtype::of<float>());  // sets up its static table while only one thread can ask
  for (const char* kernel :
       {"map", "reduce", "matmul", "gather", "scatter", "softmax_loss", "random"})
    module.def(kernel, [kernel](const py::args& arguments) { run_now(kernel, arguments); });
  module.def("empty", empty);
  module.def("address", [](py::handle array) { return view_of(array, false).offset; });

  module.def("plan_program", plan_program);
  module.def("run_program", run_program);
  module.def("snapshot", snapshot);
  module.def("unchanged", unchanged);

  module.def("instruction_sets", instruction_sets);
  module.def("use_instruction_set", use_instruction_set);
  module.def("get_num_threads", thread_count);
  module.def("set_num_threads", set_thread_count);
}

}  // namespace needle
