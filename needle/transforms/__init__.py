"""Derivatives as functions, shaped like JAX's.

Arguments are tensors, arrays or floats, or lists, tuples and dicts of them. No `.grad` is touched.
A result stays in the graph if it depends on anything outside that requires a gradient.
"""

from needle.transforms.derivatives import grad, hessian, jacobian, jvp, value_and_grad, vjp

__all__ = ["grad", "hessian", "jacobian", "jvp", "value_and_grad", "vjp"]
