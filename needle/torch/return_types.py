"""The named tuples that some functions return."""

from typing import Any, NamedTuple

from needle.ops.reductions import ValuesAndIndices


def _listed(self: Any) -> str:
    fields = (f"{name}={value!r}" for name, value in zip(self._fields, self, strict=True))
    return f"torch.return_types.{type(self).__name__}(\n" + ",\n".join(fields) + ")"


class max(ValuesAndIndices):
    __repr__ = _listed


class min(ValuesAndIndices):
    __repr__ = _listed


class sort(ValuesAndIndices):
    __repr__ = _listed


class topk(ValuesAndIndices):
    __repr__ = _listed


class histogram(NamedTuple):
    hist: Any
    bin_edges: Any

    def __repr__(self) -> str:
        return _listed(self)
