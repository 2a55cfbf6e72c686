"""PyTorch's dtypes. numpy's cannot be subclassed, so each of these stands for one of them."""

from typing import Any

import numpy as np

from needle.utils.safetensors_io import BFLOAT16


class dtype:
    """numpy, and so needle, take it wherever they take a dtype, and it equals numpy's own."""

    def __init__(self, name: str, /, stands_for: Any = None) -> None:
        self.dtype = np.dtype(stands_for or name)  # the attribute that numpy looks for
        self.name, self.kind, self.type = name, self.dtype.kind, self.dtype.type
        self.itemsize = self.dtype.itemsize
        self.is_floating_point, self.is_complex = "float" in name, self.kind == "c"
        self.is_signed = self.kind not in "bu"
        BY_NUMPYS[self.dtype] = self

    def __eq__(self, other: Any) -> Any:
        if type(other) is dtype or other is None:  # to numpy, None is float64
            return self is other
        return self.dtype.__eq__(other)

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __reduce__(self) -> str:
        """There is one of each, so a copy or a pickle refers to it by name."""
        return self.name

    def __repr__(self) -> str:
        return f"torch.{self.name}"


BY_NUMPYS: dict[np.dtype[Any], dtype] = {}
KINDS = {"b": 0, "u": 1, "i": 1, "f": 2}  # in the order of type promotion

float32, float64 = dtype("float32"), dtype("float64")
int8, int16, int32, int64 = map(dtype, ("int8", "int16", "int32", "int64"))
uint8, uint16, uint32, uint64 = map(dtype, ("uint8", "uint16", "uint32", "uint64"))
bool = dtype("bool")
# These are only names: no tensor holds them.
float16, bfloat16 = dtype("float16"), dtype("bfloat16", BFLOAT16)
complex64, complex128 = dtype("complex64"), dtype("complex128")
