"""Arrays and arithmetic: the kernel protocol, its numpy reference, and the devices."""

from needle.backend.protocol import Array, DType, Shape

__all__ = ["Array", "DType", "Shape"]
