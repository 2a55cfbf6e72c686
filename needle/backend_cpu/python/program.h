// A recording of kernel calls, ready to be replayed on any buffers of the recorded layouts.
#pragma once

#include <variant>

#include "calls.h"

namespace needle {

// The bytes that a view covers, counted from its first element.
struct Extent {
  Index low = 0, high = 0;
  explicit Extent(const View& view);
};

class Program {
 public:
  // Takes the records of backend/steps.py: a Buffer for each array of a run, and the steps.
  Program(const py::sequence& buffers, const py::sequence& steps);

  // Returns false, and runs nothing, if the arrays differ from the layouts or if a written one
  // overlaps another. A list given as `seconds` gets the time of each step.
  // Signals wait from the first write to memory that anyone else can see, so that Ctrl-C never
  // leaves half an update.
  bool run(py::handle arrays, py::handle seconds) const;

 private:
  struct Buffer {
    View layout;
    Extent extent;
    bool written;
    std::size_t first_writer = SIZE_MAX;  // a step
  };
  struct Callback {
    py::object function;
    std::vector<std::pair<View, py::object>> operands;  // with their dtypes
  };
  class Planner;

  bool bind(Arguments arrays, std::intptr_t* bases) const;
  std::size_t first_visible_write(Arguments arrays) const;
  void call_back(const Callback& callback, Arguments arrays, Bases bases) const;

  std::vector<Buffer> buffers_;
  mutable std::vector<int> by_address_;  // those that are not empty, as they lay in the last run
  std::vector<std::variant<Step, Callback>> steps_;
  double work_ = 0;
  py::object scratch_shape_, scratch_dtype_;  // null unless the last buffer is scratch
};

}  // namespace needle
