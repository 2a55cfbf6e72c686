"""The base of needle's own layers and losses."""

import functools
import inspect
from typing import Any

import numpy as np

from needle.autograd import Tensor
from needle.nn.module import Module
from needle.utils.arguments import explains_arguments


class Layer(Module):
    """A module that is made from settings alone, and explains a call that gives it others."""

    def __init__(self) -> None:
        super().__init__()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("needle.nn."):  # a user's subclass may well take tensors
            _refuse_data(explains_arguments(cls))


def _refuse_data(cls: type[Layer]) -> None:
    """Catches `ReLU(x)` for `ReLU()(x)`."""
    init = cls.__init__
    hint = ". Pass weights as weight=" if "weight" in inspect.signature(init).parameters else ""

    @functools.wraps(init)
    def refusing(self: Layer, /, *args: Any, **kwargs: Any) -> None:
        if args and _is_data(args[0]):
            raise TypeError(
                f"{cls.__name__} is made from settings, not from a tensor; make it first, "
                f"as in layer = {cls.__name__}(...), and then call layer on the data{hint}"
            )
        init(self, *args, **kwargs)

    cls.__init__ = refusing  # type: ignore[method-assign, assignment]


def _is_data(x: object) -> bool:
    """A size may come as an array, as from `labels.max() + 1`, and so may a shape."""
    if isinstance(x, np.ndarray):
        return x.ndim > (x.dtype.kind in "iu")
    return isinstance(x, Tensor) and (x.ndim > 0 or x.dtype.kind == "f")
