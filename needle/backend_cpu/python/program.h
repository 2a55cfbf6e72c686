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

  // Returns `arrays` with those that it allocates. Returns None, and runs nothing, if they differ
  // from the layouts or if a written one overlaps another. A list given as `seconds` gets the time
  // of each step.
  // Signals wait from the first write to memory that anyone else can see, so that Ctrl-C never
  // leaves half an update.
  py::object run(py::handle arrays, py::handle seconds) const;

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
  void call_back(const Callback& callback, Arguments arrays, Bases bases) const;

  std::vector<Buffer> buffers_;
  mutable std::vector<int> by_address_;  // those that are not empty, as they lay in the last run
  std::vector<std::variant<Step, Callback>> steps_;
  double work_ = 0;
  std::vector<std::pair<py::object, py::object>>
      allocations_;                             // the last buffers' shapes and dtypes
  std::size_t first_visible_write_ = SIZE_MAX;  // the first step that writes to a given array
};

}  // namespace needle
