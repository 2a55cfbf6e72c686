"""The class of `torch.__version__`."""

import operator
import re
from typing import Any

from needle.torch.absent import explain_missing_names

__all__ = ["TorchVersion"]
explain_missing_names(__name__)

_VERSION = re.compile(
    r"v?(?P<release>\d+(?:\.\d+)*)(?P<pre>[._-]?(?:a|b|rc)\d*)?(?P<post>[._-]?post\d*)?"
    r"(?P<dev>[._-]?dev\d*)?(?:\+(?P<local>.+))?"
)


def _key(text: str) -> tuple[Any, ...] | None:
    """A sort key that orders a version against a final release, by PEP 440."""
    if not (parts := _VERSION.fullmatch(text.strip().lower())):
        return None
    release = re.sub(r"(\.0+)+$", "", parts["release"])
    stage = -1 if parts["pre"] else 1 if parts["post"] else -1 if parts["dev"] else 0
    return list(map(int, release.split("."))), stage, parts["local"] or ""


class TorchVersion(str):
    """A string for which `>= "2.2"` and `>= (2, 2)` compare the numbers."""

    def _compare(self, compare: Any, other: Any) -> Any:
        text = ".".join(map(str, other)) if isinstance(other, tuple | list) else str(other)
        key = _key(text)
        return compare(str(self), other) if key is None else compare(_key(self), key)

    def __eq__(self, other: Any) -> Any:
        return self._compare(operator.eq, other)

    def __ne__(self, other: Any) -> Any:
        return self._compare(operator.ne, other)

    def __lt__(self, other: Any) -> Any:
        return self._compare(operator.lt, other)

    def __le__(self, other: Any) -> Any:
        return self._compare(operator.le, other)

    def __gt__(self, other: Any) -> Any:
        return self._compare(operator.gt, other)

    def __ge__(self, other: Any) -> Any:
        return self._compare(operator.ge, other)

    __hash__ = str.__hash__
