// A recording of kernel calls, ready to be replayed on any buffers of the recorded layouts.
#pragma once

#include "calls.h"

namespace needle {

class Program {
 public:
  // `buffers` holds (layout, written) for each buffer, and `groups` the calls, as
  // (kernel, arguments). A group of several is a chain of maps, perhaps after a matmul. Layouts
  // and array operands are (buffer, offset, shape, strides, dtype); buffer -1 - i is scratch tile
  // i.
  Program(const py::list& buffers, const py::list& groups);

  // Returns false, and runs nothing, if the arrays differ from the layouts or if a written one
  // overlaps another. A list given as `seconds` gets the time of each group.
  bool run(const py::tuple& arrays, const py::object& seconds) const;

 private:
  struct Buffer {
    View layout;
    Extent extent;
    bool written;
  };
  struct Callback {
    py::object function;
    std::vector<std::pair<View, py::dtype>> operands;
  };
  struct Group {
    Step step;
    Callback callback;  // instead of the step, if it has a function
  };

  View read(py::handle operand, bool written) const;
  Group plan(const py::list& calls) const;
  bool bind(const py::tuple& arrays, std::intptr_t* bases) const;
  void call_back(const Callback& callback, const py::tuple& arrays, Bases bases) const;

  std::vector<Buffer> buffers_;
  std::vector<Group> groups_;
};

}  // namespace needle
