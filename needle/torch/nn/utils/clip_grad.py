"""Gradient clipping."""

from collections import defaultdict
from typing import Any

import needle as ndl
from needle.autograd.grad_state import latest_grad
from needle.fusion.updates import Symbol, fused
from needle.torch.tensors import Tensor, adopt, tensor


def _with_gradients(parameters: Any) -> list[Any]:
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    return [p for p in given if latest_grad(p) is not None]


def clip_grad_norm_(parameters: Any, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale the gradients to a joint norm of at most `max_norm`. Return the old norm."""
    if not (params := _with_gradients(parameters)):
        return tensor(0.0)
    if norm_type == 2:
        return adopt(ndl.optim.clip_grad_norm(params, max_norm))
    norm = ndl.stack([p.grad.detach().norm(float(norm_type)) for p in params]).norm(
        float(norm_type)
    )
    for p in params:
        p.grad.mul_((max_norm / (norm + 1e-6)).clip(max=1))
    return adopt(norm)


def clip_grad_value_(parameters: Any, clip_value: float) -> None:
    by_device = defaultdict(list)
    for p in _with_gradients(parameters):
        by_device[p.device].append(latest_grad(p))
    for grads in by_device.values():
        _clip([], grads, limit=float(clip_value))


@fused
def _clip(grad: Any, *, limit: float) -> None:
    grad[...] = Symbol("clip", grad, -limit, limit)
