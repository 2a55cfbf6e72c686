"""Distinct values, buckets and histograms. None has a gradient."""

# needle's ops are annotated with its base class, though they return the class of their inputs.
# mypy: disable-error-code="return-value"
from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

import needle as ndl
from needle.autograd.interop import values_for
from needle.autograd.modes import is_in_graph
from needle.autograd.primitives import OnHost, error_node
from needle.backend import DType, HostArray
from needle.backend.dtypes import floating
from needle.fusion import Composite
from needle.ops.indexing import Gather
from needle.torch import return_types

if TYPE_CHECKING:
    from needle.torch.tensors import Tensor


def _marked(name: str, result: ndl.Tensor, *inputs: Tensor | None) -> Tensor:
    """As in PyTorch, the result has a graph if an input does, and a backward pass raises there."""
    if is_in_graph(*inputs) and result.dtype.kind == "f":
        return error_node(result, f"backward: {name} has no gradient; detach() its input")
    return result


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct values in order, whatever `sorted` says. No NaN equals another."""
    values = values_for("unique()", input)
    # Asked for the counts, numpy uses its vectorized sort, and not a hash table.
    found: Any = np.unique(values, False, cast(Any, return_inverse), True, dim, equal_nan=False)
    first, *others = (
        input.new_tensor(x, dtype=x.dtype) for x in found[: None if return_counts else -1]
    )
    first = _marked("unique", first, input)
    return (first, *others) if others else first


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 up occurs, or the sum of its weights."""
    labels = values_for("bincount()", input)
    if weights is None:
        return input.new_tensor(np.bincount(labels, None, minlength), dtype=np.int64)
    sums = np.bincount(labels, values_for("bincount()", weights), minlength)
    dtype = np.float32 if weights.dtype == np.float32 else np.float64
    return _marked("bincount", input.new_tensor(sums, dtype=dtype), weights)


class Bucketize(Composite):
    """A binary search for all values at once. It has no branches to mispredict, as numpy's has."""

    differentiable = False

    def __init__(self, right: bool) -> None:
        self.right = right

    def formula(self, values: ndl.Tensor, boundaries: ndl.Tensor) -> ndl.Tensor:
        if boundaries.ndim != 1:
            raise ValueError(f"bucketize: the boundaries must be a vector, not {boundaries.shape}")
        flat, remaining = values.flatten(), len(boundaries)
        passed = ndl.zeros_like(flat, dtype=np.int64)
        while remaining:
            half = (remaining + 1) // 2
            middle = Gather()(boundaries[half - 1 :], passed)
            stops = middle > flat if self.right else middle >= flat
            passed, remaining = ndl.where(stops, passed, passed + half), remaining - half
        return passed.reshape(values.shape)


def bucketize(
    input: Tensor, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """How many of the sorted `boundaries` lie below each value, or with `right` up to it."""
    indices = Bucketize(bool(right))(input, boundaries)
    return indices.to(np.int32) if out_int32 else indices


def _limits(name: str, values: HostArray, given: Any, margin: float) -> tuple[float, float]:
    """The range that is given, or else that of the values. An empty one is widened."""
    low, high = given or ((values.min().item(), values.max().item()) if values.size else (0, 0))
    if not -math.inf < low <= high < math.inf:
        raise ValueError(f"{name}: the range from {low} to {high} is not finite, or is reversed")
    return (low, high) if low < high else (low - margin, high + margin)


def _histc(bins: int, low: float, high: float, values: HostArray) -> HostArray:
    limits = _limits("histc", values, None if low == high else (low, high), 1)
    start, end = np.array(limits, floating(values.dtype))
    inside = values[(values >= start) & (values <= end)]
    counts = np.bincount(((inside - start) * bins / (end - start)).astype(np.int64), None, bins)
    counts[bins - 1] += counts[bins:].sum()  # the last bin includes its upper edge
    return counts[:bins].astype(values.dtype)


def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The counts in bins of equal width, from `min` to `max`, or over all values if those are 0."""
    if bins < 1:
        raise ValueError(f"histc: needs at least one bin, not {bins}")
    return _marked("histc", OnHost(_histc, bins, float(min), float(max))(input), input)


def evenly_spaced(start: float, end: float, count: int, dtype: DType) -> HostArray:
    """np.linspace, with PyTorch's rounding: steps from the nearer end, of a size in `dtype`."""
    ends = np.array([start, end]).astype(dtype)
    first, last = ends.tolist()
    step = (np.diff(ends)[0] if dtype.kind == "f" else last - first) / max(count - 1, 1)
    values, half = np.arange(count) * float(step), max(count // 2, 1)
    return np.concatenate(
        [first + values[:half], last - values[::-1][half:]], dtype=dtype, casting="unsafe"
    )


def _equal_bins(bins: int, given: Any, values: HostArray) -> HostArray:
    low, high = _limits("histogram", values, given or (None if values.size else (0, 1)), 0.5)
    return evenly_spaced(low, high, bins + 1, floating(values.dtype))


def _histogram(density: bool, values: HostArray, edges: HostArray, *weights: HostArray) -> Any:
    precise = weights[0].astype(np.float64).reshape(values.shape) if weights else None
    with np.errstate(all="ignore"):
        return np.histogram(values, edges, None, density, precise)[0].astype(edges.dtype)


def histogram(
    input: Tensor,
    bins: int | Tensor = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Any:
    """The pair (hist, bin_edges). `bins` is their number, or a tensor of their edges."""
    if isinstance(bins, ndl.Tensor):
        edges = bins.detach().to(floating(input.dtype), copy=True)
    elif bins < 1:
        raise ValueError(f"histogram: needs at least one bin, not {bins}")
    else:
        edges = OnHost(_equal_bins, bins, range and tuple(map(float, range)))(input)
    hist = OnHost(_histogram, bool(density))(input, edges, *[] if weight is None else [weight])
    return return_types.histogram(_marked("histogram", hist, input, weight), edges)
