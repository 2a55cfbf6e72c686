"""Finds how far to go along a direction of descent."""

import math
from collections.abc import Callable
from typing import NamedTuple

from needle.autograd import Tensor

ENOUGH_DECREASE = 1e-4  # as a share of what the first slope promises
FLAT_ENOUGH = 0.9  # as a share of the first slope
MARGIN = 0.1  # the share of a bracket, at each end, in which a trial would teach little


class Point(NamedTuple):
    """The loss at the distance `t` along the line, and its derivative along the line."""

    t: float
    loss: float
    slope: float
    grad: Tensor


def _cubic_minimum(a: Point, b: Point, least: float, most: float) -> float:
    """Where the cubic with the losses and slopes of `a` and `b` is lowest, or else the middle."""
    a, b = (a, b) if a.t <= b.t else (b, a)
    try:
        bend = a.slope + b.slope - 3 * (b.loss - a.loss) / (b.t - a.t)
        root = math.sqrt(bend * bend - a.slope * b.slope)
        t = b.t - (b.t - a.t) * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):  # it has no minimum
        t = math.nan
    return (least + most) / 2 if math.isnan(t) else min(max(t, least), most)


def _lower_first(a: Point, b: Point) -> tuple[Point, Point]:
    return (b, a) if b.loss < a.loss else (a, b)


def strong_wolfe(
    probe: Callable[[float], Point], start: Point, t: float, retries: int, resolution: float
) -> Point:
    """A point where the loss has fallen enough and the slope is flat enough, trying `t` first.

    It goes further out until two points bracket such a place, and then narrows the bracket. After
    `retries` more probes, or in a bracket narrower than `resolution`, it settles for the lowest.
    """

    def has_fallen(point: Point) -> bool:
        return point.loss <= start.loss + ENOUGH_DECREASE * point.t * start.slope

    def is_flat(point: Point) -> bool:
        return abs(point.slope) <= -FLAT_ENOUGH * start.slope

    near, far = start, probe(t)
    for used in range(retries):
        if not has_fallen(far) or (used > 1 and far.loss >= near.loss):
            break
        if is_flat(far):
            return far
        if far.slope >= 0:
            break
        further = _cubic_minimum(near, far, far.t + (far.t - near.t) / 100, far.t * 10)
        near, far = far, probe(further)
    else:
        return _lower_first(start, far)[0]

    low, high = _lower_first(near, far)
    was_at_edge = False
    for _ in range(retries - used):
        left, right = sorted((low.t, high.t))
        if right - left < resolution:
            break
        t = _cubic_minimum(low, high, left, right)
        margin = MARGIN * (right - left)
        inside = min(max(t, left + margin), right - margin)
        if was_at_edge or t in (left, right):  # one trial near an end is allowed, but not two
            t = inside
        was_at_edge = t != inside
        point = probe(t)
        if not has_fallen(point) or point.loss >= low.loss:
            low, high = _lower_first(low, point)
        elif is_flat(point):
            return point
        elif point.slope * (high.t - low.t) >= 0:
            low, high = point, low
        else:
            low = point
    return low
