// Ctrl-C. Python only runs its signal handlers when asked to, and a kernel may take minutes.
#pragma once

#include <pybind11/pybind11.h>

#include "../threads.h"

namespace needle {

constexpr double kWorkWorthReleasingGil = 1 << 15;
constexpr double kWorkBetweenSignalChecks = 1e8;

// Both of these are called without the GIL.
inline void check_signals() {
  pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

// A handler may call kernels itself, so it must not run on a thread whose scratch memory is in use.
template <class Run>
void run_interruptibly(double work, const Run& run, Bases bases) {
  if (work < kWorkBetweenSignalChecks) return run(bases);
  run_cancellable([&] { run(bases); }, check_signals);
}

}  // namespace needle
