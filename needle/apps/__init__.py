"""In a clone, the apps lie beside the package. A wheel has their folder in place of this one."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[2] / "apps")]
