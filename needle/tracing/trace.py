"""The form of a recording: kernel calls on numbered buffers."""

from typing import Any, NamedTuple

from needle.backend import Array, DType, Shape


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


# Where each kernel's outputs are among its arguments.
_OUTPUTS = {"matmul": (0,), "gather": (0,), "random": (0,), "softmax_loss": (0, 1)}


class Call(NamedTuple):
    kernel: str
    args: tuple[Any, ...]

    @property
    def name(self) -> str:
        """What a profile calls it."""
        return str(self.args[0]) if self.kernel in ("map", "reduce") else self.kernel

    @property
    def refs(self) -> list[Ref]:
        return [x for x in self.args if isinstance(x, Ref)]

    @property
    def outputs(self) -> list[Ref]:
        return [self.args[i] for i in _OUTPUTS.get(self.kernel, (1,))]

    def with_refs(self, moved: dict[int, tuple[int, int]]) -> "Call":
        """Move the operands in each buffer of `moved` to its (new buffer, offset in that)."""

        def move(x: Any) -> Any:
            if not isinstance(x, Ref) or x.buffer not in moved:
                return x
            buffer, offset = moved[x.buffer]
            return x._replace(buffer=buffer, offset=offset + x.offset)

        return Call(self.kernel, tuple(map(move, self.args)))


Group = list[Call]  # calls that run as one: a chain of maps, perhaps after a matmul


def touched(calls: Group) -> set[int]:
    return {ref.buffer for call in calls for ref in call.refs}


def written(calls: Group) -> set[int]:
    return {ref.buffer for call in calls for ref in call.outputs}
