"""numpy's functions and methods, with numpy's meanings, computed in needle's ops."""

from needle.numpy_adapter import dispatch as dispatch
