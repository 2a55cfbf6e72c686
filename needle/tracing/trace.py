"""The form of a recording: kernel calls on numbered buffers."""

from needle.backend import Array
from needle.backend.steps import Call, Ref


def ref_to(array: Array, buffer: int, offset: int = 0) -> Ref:
    shape, strides = array.shape, array.strides
    if 1 in shape or 0 in shape:  # a stride that is never taken can be anything in numpy
        strides = tuple(
            stride * (n > 1 and array.size > 0) for n, stride in zip(shape, strides, strict=True)
        )
    return Ref(buffer, offset, shape, strides, array.dtype)


Group = list[Call]  # calls that run as one: a chain of maps, perhaps after a matmul


def touched(calls: Group) -> set[int]:
    return {ref.buffer for call in calls for ref in call.refs}


def written(calls: Group) -> set[int]:
    return {ref.buffer for call in calls for ref in call.outputs}
