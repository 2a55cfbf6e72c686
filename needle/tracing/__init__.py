"""`jit`: record kernel calls, optimize them, guard the state they depend on, and replay them."""

from needle.tracing.jitted import jit

__all__ = ["jit"]
