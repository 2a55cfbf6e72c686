"""L-BFGS, which learns the loss's curvature from how the gradient changes from step to step."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from needle import ops
from needle.autograd import Tensor
from needle.autograd.creation import tensor
from needle.autograd.modes import enable_grad, no_grad
from needle.backend.dtypes import int64
from needle.ops.factories import zeros, zeros_like
from needle.optim.groups import Group
from needle.optim.optimizer import Optimizer, as_number
from needle.utils.arguments import explains_arguments

MIN_CURVATURE = 1e-10  # a step that found less says nothing that can be trusted

Pair = tuple[Tensor, Tensor]


def _flat(parts: Iterable[Tensor]) -> Tensor:
    return ops.cat([x.reshape(-1) for x in parts])


def _dot(a: Tensor, b: Tensor) -> float:
    return float(a @ b)


def _largest(x: Tensor) -> float:
    return float(abs(x).max())


def _direction(grad: Tensor, history: list[Pair]) -> Tensor:
    """-H @ grad, for an inverse Hessian H fitted to steps s and their changes y of the gradient."""
    d, undone = -grad, []
    for s, y in reversed(history):
        curvature = s @ y
        share = s @ d / curvature
        d = d - share * y
        undone.append((s, y, curvature, share))
    if history:
        s, y = history[-1]
        d = d * (s @ y / (y @ y))
    for s, y, curvature, share in reversed(undone):
        d = d + (share - y @ d / curvature) * s
    return d


@explains_arguments
class LBFGS(Optimizer):
    """Limited-memory BFGS, a quasi-Newton optimizer for a smooth loss over the whole dataset.

    Each `step(closure)` takes up to `max_iter` iterations. It stops early after `max_eval` calls of
    the closure, or when the gradient or the progress is within its tolerance. The step size is
    `lr`, or is found by a line search with `line_search_fn="strong_wolfe"`. It takes one parameter
    group, and keeps 2 * `history_size` copies of the parameters.

    A step branches on the loss's values, so `jit` runs it eagerly. Apply `jit` to the closure:

    >>> import needle as ndl
    >>> x = ndl.tensor([-1.2, 1.0], requires_grad=True)
    >>> @ndl.jit
    ... def closure():
    ...     loss = (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
    ...     loss.backward()
    ...     return loss
    >>> _ = LBFGS([x], max_iter=100, line_search_fn="strong_wolfe").step(closure)
    >>> x.allclose([1.0, 1.0], atol=1e-3)
    True
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        if history_size < 1:
            raise ValueError(f"history_size must be at least 1, not {history_size}")
        settings = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, settings)
        self._history: list[Pair] = []  # steps, each with the change in the gradient over it
        self._latest: Pair | None = None  # the last step, with the gradient before it

    def add_param_group(self, entries: Mapping[str, Any]) -> None:
        if self.param_groups:
            raise ValueError(
                "LBFGS updates all its parameters as one vector, so it takes one group"
            )
        super().add_param_group(entries)

    def new_state(self, p: Tensor, group: Group) -> dict[str, Tensor]:
        counts = ("n_iter", "func_evals") if p is group["params"][0] else ()
        return {name: zeros((), dtype=int64, device=p.device) for name in counts}

    def _evaluate(self, closure: Callable[[], Any]) -> tuple[Any, Tensor]:
        """What the closure returns, and all the gradients in one vector."""
        with enable_grad():
            loss = closure()
        if loss is None:
            raise TypeError("LBFGS: the closure must return the loss")
        (grads,) = self._gradients()
        flat = _flat([grads[p] if p in grads else zeros_like(p) for p in self.params])
        self._consume(grads)
        self.state_beside(self.params[0])["func_evals"] += 1
        return loss, flat

    def _move_to(self, position: Tensor) -> None:
        parts = position.split([p.numel() for p in self.params])
        for p, part in zip(self.params, parts, strict=True):
            p.copy_(part.reshape(p.shape))

    def _remember(self, grad: Tensor, limit: int) -> None:
        """Learn from the last step. The memory follows the parameters to their device and dtype."""
        if self._latest is not None:
            *history, (s, before) = [
                (a.to(grad.device, grad.dtype), b.to(grad.device, grad.dtype))
                for a, b in (*self._history, self._latest)
            ]
            if _dot(s, y := grad - before) > MIN_CURVATURE:
                history.append((s, y))
            self._history = history[-limit:]

    @no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Run the iterations. `closure` must compute the loss, call `backward()` and return it."""
        (group,) = self.param_groups
        if (search := group["line_search_fn"]) not in (None, "strong_wolfe"):
            raise ValueError(f"line_search_fn must be None or 'strong_wolfe', not {search!r}")
        self._init_state(self.params[0], group)
        first_loss, grad = self._evaluate(closure)
        loss, calls, tolerance = as_number(first_loss), 1, group["tolerance_change"]

        def probe(t: float) -> Point:
            nonlocal calls
            calls += 1
            self._move_to(origin + t * d)
            loss, grad = self._evaluate(closure)
            return Point(t, as_number(loss), _dot(grad, d), grad)

        for iteration in range(1, group["max_iter"] + 1):
            if _largest(grad) <= group["tolerance_grad"]:
                break
            self.state_beside(self.params[0])["n_iter"] += 1
            self._remember(grad, group["history_size"])
            origin, d, t = _flat(self.params), _direction(grad, self._history), group["lr"]
            if self._latest is None:  # nothing is known of the scale yet
                t /= max(1, float(abs(grad).sum()))
            self._latest = t * d, grad
            start = Point(0, loss, _dot(grad, d), grad)
            if start.slope > -tolerance:
                break
            if search:
                resolution = tolerance / (_largest(d) or math.inf)
                end = strong_wolfe(probe, start, t, group["max_eval"] - calls, resolution)
                self._move_to(origin + end.t * d)
                self._latest = end.t * d, grad
            elif iteration < group["max_iter"]:
                end = probe(t)
            else:  # the next step will evaluate there, perhaps on other data
                self._move_to(origin + t * d)
                break
            has_stalled = _largest(end.t * d) <= tolerance or abs(end.loss - loss) < tolerance
            if has_stalled or calls >= group["max_eval"]:
                break
            loss, grad = end.loss, end.grad
        return first_loss

    def state_dict(self) -> dict[str, Any]:
        pairs = [] if self._latest is None else [*self._history, self._latest]
        return super().state_dict() | {"memory": [(tensor(a), tensor(b)) for a, b in pairs]}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        size = sum(p.numel() for p in self.params)
        device = self.params[0].device
        pairs = [
            (tensor(a, None, device), tensor(b, None, device)) for a, b in saved.get("memory", ())
        ]
        if "memory" not in saved or any(x.shape != (size,) for pair in pairs for x in pair):
            raise ValueError(f"the state does not fit an LBFGS with {size:,} parameters")
        super().load_state_dict(saved)
        self._history, self._latest = pairs[:-1], pairs[-1] if pairs else None


SUFFICIENT_DECREASE = 1e-4  # c1 of the Wolfe conditions, or Armijo's
CURVATURE = 0.9  # c2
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
        d1 = a.slope + b.slope - 3 * (b.loss - a.loss) / (b.t - a.t)
        d2 = math.sqrt(d1 * d1 - a.slope * b.slope)
        t = b.t - (b.t - a.t) * (b.slope + d2 - d1) / (b.slope - a.slope + 2 * d2)
    except (ValueError, ZeroDivisionError):  # it has no minimum
        t = math.nan
    return (least + most) / 2 if math.isnan(t) else min(max(t, least), most)


def _lower_first(a: Point, b: Point) -> tuple[Point, Point]:
    return (b, a) if b.loss < a.loss else (a, b)


def strong_wolfe(
    probe: Callable[[float], Point], start: Point, t: float, retries: int, resolution: float
) -> Point:
    """A point that meets the strong Wolfe conditions, trying the step length `t` first.

    It goes further out until two points bracket such a place, and then narrows the bracket. After
    `retries` more probes, or in a bracket narrower than `resolution`, it settles for the lowest.
    """

    def meets_armijo(point: Point) -> bool:
        # Near the minimum, the decrease is too small for the loss's dtype to show.
        goal = start.loss + SUFFICIENT_DECREASE * point.t * start.slope
        with np.errstate(over="ignore"):
            return bool(start.grad.dtype.type(point.loss) <= start.grad.dtype.type(goal))

    def meets_curvature(point: Point) -> bool:
        return abs(point.slope) <= -CURVATURE * start.slope

    near, far = start, probe(t)
    for used in range(retries):
        if not meets_armijo(far) or (used > 1 and far.loss >= near.loss):
            break
        if meets_curvature(far):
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
        if not meets_armijo(point) or point.loss >= low.loss:
            low, high = _lower_first(low, point)
        elif meets_curvature(point):
            return point
        elif point.slope * (high.t - low.t) >= 0:
            low, high = point, low
        else:
            low = point
    return low
