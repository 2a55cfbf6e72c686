"""The steps of a program: what a backend is given to plan once and then run many times.

A program works on numbered buffers, and is given an array for each when it runs. Its steps run in
order. `relu(x @ w + bias)`, with x, w, bias and the result y as Refs, is the single step

    Product(partial_sums, x, w, stored=False, epilogue=(
        Call("map", ("add", Tile(1, ...), Tile(0, ...), bias)),
        Call("map", ("relu", y, Tile(1, ...))),
    ))
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from needle.backend.protocol import Array, DType, Shape

MAX_TILES = 8


class Ref(NamedTuple):
    """An operand: a strided view, `offset` bytes into a buffer."""

    buffer: int
    offset: int
    shape: Shape
    strides: Shape
    dtype: DType


def ref_to(array: Array, buffer: int, offset: int = 0) -> Ref:
    shape, strides = array.shape, array.strides
    if 1 in shape or 0 in shape:  # a stride that is never taken can be anything in numpy
        strides = tuple(
            stride * (n > 1 and array.size > 0) for n, stride in zip(shape, strides, strict=True)
        )
    return Ref(buffer, offset, shape, strides, array.dtype)


class Tile(NamedTuple):
    """An intermediate that exists only inside one step, a tile at a time."""

    number: int  # below MAX_TILES; it may be given to another once this one has been read
    shape: Shape
    dtype: DType


class Buffer(NamedTuple):
    """The layout that a run's array must have, and whether the program writes to it."""

    layout: Ref
    written: bool
    is_allocated: bool = False  # if so, each run makes a new array. Such buffers come last.


# Where each kernel's outputs are among its arguments.
_OUTPUTS = {
    **dict.fromkeys(("map", "reduce", "scatter"), slice(1, 2)),
    **dict.fromkeys(("matmul", "gather", "random"), slice(1)),
    "softmax_loss": slice(2),
}


@dataclass(init=False)
class Call:
    """A kernel call, with Refs for arrays. As a step, it is any kernel but map and matmul."""

    __slots__ = "args", "kernel", "outputs", "refs"
    kernel: str
    args: tuple[Any, ...]

    def __init__(self, kernel: str, args: tuple[Any, ...]) -> None:
        self.kernel, self.args = kernel, args
        self.refs: list[Ref] = [x for x in args if type(x) is Ref]
        # Those of "call" are (function, count, *outputs, *inputs).
        where = slice(2, 2 + args[1]) if kernel == "call" else _OUTPUTS[kernel]
        self.outputs: tuple[Ref, ...] = args[where]

    @property
    def name(self) -> str:
        """What a profile calls it."""
        return str(self.args[0]) if self.kernel in ("map", "reduce") else self.kernel

    def with_refs(self, moved: Mapping[int, tuple[int, int]]) -> "Call":
        """Move the operands in each buffer of `moved` to its (new buffer, offset in that)."""
        args = list(self.args)
        for i, x in enumerate(args):
            if type(x) is Ref and x.buffer in moved:
                buffer, offset = moved[x.buffer]
                args[i] = Ref(buffer, offset + x.offset, x.shape, x.strides, x.dtype)
        return Call(self.kernel, tuple(args))


class FusedElementwise(NamedTuple):
    """One or more maps with outputs of one shape, which may run together, a tile at a time."""

    maps: tuple[Call, ...]

    @property
    def name(self) -> str:
        return "+".join(call.name for call in self.maps)


class Unrolled(NamedTuple):
    """Small maps of any shapes, in order. A backend may run them an element at a time."""

    maps: tuple[Call, ...]

    @property
    def name(self) -> str:
        return "unrolled"


class SgdUpdate(NamedTuple):
    """weights -= lr * product, bit for bit as the map "descend" does it. `lr` is a scalar."""

    weights: Ref
    lr: Ref


class Product(NamedTuple):
    """out = a @ b, followed on each finished tile by an epilogue of maps or by an SGD update."""

    out: Ref
    a: Ref
    b: Ref
    epilogue: tuple[Call, ...] = ()
    stored: bool = True  # if not, the epilogue reads the product as Tile 0, and `out` is scratch
    sgd_update: SgdUpdate | None = None  # only with no epilogue, and if it is not stored
    bfloat16: bool = False

    @property
    def name(self) -> str:
        after = ["descend"] if self.sgd_update else [call.name for call in self.epilogue]
        return "+".join(["matmul", *after])


class Callback(NamedTuple):
    """Python code that runs in place of a kernel, as function(*outputs, *inputs) on arrays."""

    function: Callable[..., object]
    outputs: tuple[Ref, ...]
    inputs: tuple[Ref, ...]

    @property
    def name(self) -> str:
        return "call"


class Loop(NamedTuple):
    """Steps that each treat their operands' rows independently, run a block of rows at a time.

    The iterations may run in parallel. In iteration i, the steps' buffer j is row i of `parts[j]`.
    Their last buffer has `local_bytes`, and lasts for one iteration. The results are bit for bit
    those of the steps run whole.
    """

    iterations: int
    parts: tuple[Buffer, ...]
    local_bytes: int
    steps: tuple["Step", ...]  # no Callback, Unrolled or Loop

    @property
    def name(self) -> str:
        return f"loop({', '.join(step.name for step in self.steps)})"


Step: TypeAlias = Call | FusedElementwise | Unrolled | Product | Callback | Loop

# program(arrays, seconds) runs the steps, and appends the time of each to `seconds` if that is a
# list. It returns `arrays` followed by those that it has allocated. It returns None, having run
# nothing, if an array differs from its buffer's layout or if a written one overlaps another.
Program: TypeAlias = Callable[[tuple[Array, ...], list[float] | None], tuple[Array, ...] | None]
Planner: TypeAlias = Callable[[Sequence[Buffer], Sequence[Step]], Program]
