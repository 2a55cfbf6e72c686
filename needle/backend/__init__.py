"""Arrays and arithmetic: the kernel protocol, its numpy reference, and the devices."""

from needle.backend.device import Device
from needle.backend.protocol import Array, Arrays, DType, HostArray, Shape

__all__ = ["Array", "Arrays", "DType", "Device", "HostArray", "Shape"]
