"""The programs of benchmarks/scientific.py in each library, which is imported only if it runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import scientific
from benchmarks.harness import Job
from benchmarks.scientific import Library, Program

Run = Callable[[], Any]
Make = Callable[[Library], Program]


def _needle(make: Make) -> Callable[[], Run]:
    import needle as ndl

    function, args = make(Library(np, ndl.grad))
    return lambda: partial(ndl.jit(function), *args)


def _jax(make: Make) -> Callable[[], Run]:
    import jax

    def scan(step: Any, state: Any, inputs: Any) -> Any:
        return jax.lax.scan(lambda state, x: (step(state, x), None), state, inputs)[0]

    def compile_afresh() -> Run:
        jax.clear_caches()
        jitted = jax.jit(function)
        return lambda: jitted(*args).block_until_ready()

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # which costs more than these calls
    solve_lower = partial(jax.scipy.linalg.solve_triangular, lower=True)
    function, arrays = make(Library(jax.numpy, jax.grad, jax.numpy.asarray, scan, solve_lower))
    args = list(map(jax.numpy.asarray, arrays))
    return compile_afresh


def _autograd(make: Make) -> Callable[[], Run]:
    import autograd.numpy
    import autograd.scipy.linalg

    solve_lower = partial(autograd.scipy.linalg.solve_triangular, lower=True)
    function, args = make(Library(autograd.numpy, autograd.grad, solve_lower=solve_lower))
    return lambda: partial(function, *args)


def _torch(make: Make) -> Callable[[], Run]:
    import torch

    def grad(function: Any) -> Any:
        def gradient(x: Any, *others: Any) -> Any:
            x = x.detach().requires_grad_()
            return torch.autograd.grad(function(x, *others), x)[0]

        return gradient

    solve_lower = partial(torch.linalg.solve_triangular, upper=False)
    function, args = make(Library(torch, grad, torch.tensor, solve_lower=solve_lower))
    return lambda: partial(function, *map(torch.tensor, args))


_LIBRARIES = {"needle": _needle, "jax": _jax, "autograd": _autograd, "torch": _torch}


def job(library: str, program: str, sizes: dict[str, int], afresh: bool = False) -> Job:
    """A call. With `afresh`, the first three calls, which include recording or compiling."""
    start = _LIBRARIES[library](partial(getattr(scientific, program), **sizes))

    def first_calls() -> Run:
        run = start()
        run(), run(), run()
        return run

    run = first_calls()
    return Job(first_calls if afresh else run, lambda: float(np.linalg.norm(np.asarray(run()))))
