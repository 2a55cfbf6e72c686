"""Arrays and arithmetic: the kernel protocol, its numpy reference, and the devices."""

from needle.backend.device import Device
from needle.backend.protocol import Array, DType, HostArray, Shape

__all__ = ["Array", "DType", "Device", "HostArray", "Shape"]
