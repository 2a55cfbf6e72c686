"""`__version__`, which compares as a version does."""

import operator
import re
from typing import Any

_VERSION = re.compile(
    r"v?(?P<release>\d+(?:\.\d+)*)(?P<pre>[._-]?(?:a|b|rc)\d*)?(?P<post>[._-]?post\d*)?"
    r"(?P<dev>[._-]?dev\d*)?(?:\+(?P<local>.+))?"
)


def _key(text: str) -> tuple[Any, ...] | None:
    """What orders a version against a final release, by PEP 440."""
    if not (parts := _VERSION.fullmatch(text.strip().lower())):
        return None
    release = re.sub(r"(\.0+)+$", "", parts["release"])
    stage = -1 if parts["pre"] else 1 if parts["post"] else -1 if parts["dev"] else 0
    return list(map(int, release.split("."))), stage, parts["local"] or ""


def _comparison(compare: Any) -> Any:
    def method(self: str, other: Any) -> Any:
        text = ".".join(map(str, other)) if isinstance(other, tuple | list) else str(other)
        key = _key(text)
        return compare(str(self), other) if key is None else compare(_key(self), key)

    return method


class TorchVersion(str):
    """A string for which `>= "2.2"` and `>= (2, 2)` compare the numbers."""

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = str.__hash__
