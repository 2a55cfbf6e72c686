"""`jit`: record kernel calls, optimise them, guard the state they depend on, and replay them."""

from needle.tracing.jitted import jit

__all__ = ["jit"]
