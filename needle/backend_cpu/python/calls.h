// Turns a kernel call, as Python writes it, into a step. Nothing unchecked gets past here.
#pragma once

#include "../kernels.h"
#include "arrays.h"
#include "fastcall.h"

namespace needle {

// Reads one array operand of a call: an ndarray in an eager call, and a record in a program.
using ReadView = std::function<View(py::handle operand, bool written)>;

// `arguments` are those of the kernel of that name in backend/protocol.py.
Map read_map(Arguments arguments, const ReadView& read);
// Any kernel but map and matmul, which a program holds as FusedElementwise and Product.
Step plan_call(std::string_view kernel, Arguments arguments, const ReadView& read,
               bool in_loop = false);

// Reads an operand that must lie in memory, and so cannot be a scratch tile.
View read_stored(py::handle operand, bool written, const ReadView& read);

}  // namespace needle
