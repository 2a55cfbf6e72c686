"""Decides which storages hold a file's tensors, so that those that share memory still do."""

from collections.abc import Iterable
from typing import NamedTuple

import needle as ndl
from needle.autograd.interop import array_for
from needle.backend import Array, Device, Shape
from needle.backend.steps import ref_to
from needle.fusion.ir import span
from needle.torch import layouts


class Storage(NamedTuple):
    values: Array  # in C order
    device: Device


class View(NamedTuple):
    storage: int
    offset: int
    strides: Shape  # like the offset, in elements


def address(x: ndl.Tensor) -> int:
    return x.device.storage.address(x._array)


def bounds(x: ndl.Tensor) -> tuple[int, int]:
    """The address of its first byte, and of the one after its last."""
    return span(ref_to(x._array, 0, address(x)))


def overlapping(tensors: Iterable[ndl.Tensor]) -> list[list[ndl.Tensor]]:
    """Groups whose ranges of memory overlap. CUDA's addresses are apart from the host's."""
    groups: list[list[ndl.Tensor]] = []
    end = 0
    for (low, high), x in sorted([(bounds(x), x) for x in tensors], key=lambda pair: pair[0]):
        if low >= end:
            groups.append([])
        groups[-1].append(x)
        end = max(end, high)
    return groups


def assign(tensors: list[ndl.Tensor]) -> tuple[list[Storage], dict[int, View]]:
    """The storages, and each tensor's view of one, by the tensor's id."""
    groups: list[list[ndl.Tensor]] = []
    by_dtype: dict[object, list[ndl.Tensor]] = {}
    for x in tensors:
        array = array_for("torch.save", x)
        if array.size and min(array.strides, default=0) >= 0:
            by_dtype.setdefault(array.dtype, []).append(x)
        else:  # PyTorch has no negative strides
            groups.append([x])
    for alike in by_dtype.values():
        groups += overlapping(alike)
    order = {id(x): i for i, x in enumerate(tensors)}
    groups.sort(key=lambda group: min(order[id(x)] for x in group))  # not by address, which varies

    storages: list[Storage] = []
    views: dict[int, View] = {}
    for key, group in enumerate(groups):
        first, step = group[0], group[0].dtype.itemsize
        if len(group) == 1 or len({(address(x), x.shape, x._array.strides) for x in group}) == 1:
            values, strides = _packed(first)
            views |= {id(x): View(key, 0, strides) for x in group}
        else:
            start, end = address(first), max(bounds(x)[1] for x in group)
            values = first.device.storage.view(first._array, ((end - start) // step,), (step,))
            for x in group:
                strides = tuple(stride // step for stride in x._array.strides)
                views[id(x)] = View(key, (address(x) - start) // step, strides)
        storages.append(Storage(values, first.device))
    return storages, views


def _packed(x: ndl.Tensor) -> tuple[Array, Shape]:
    """The values without gaps or repeats, in the order that PyTorch has them, and their strides."""
    array, layout = x._array, layouts.layout_of(x)
    if layouts.is_contiguous(layout):
        return array, layouts.dense(array.shape).strides
    repeated = [n > 1 and not stride for n, stride in zip(array.shape, array.strides, strict=True)]
    array = array[tuple(slice(1 if repeats else None) for repeats in repeated)]
    order = tuple(sorted(range(array.ndim), key=lambda axis: -abs(layout.strides[axis])))
    strides = zip(layouts.dense(array.shape, order).strides, repeated, strict=True)
    return array.transpose(order), tuple(0 if repeats else stride for stride, repeats in strides)
