import sys

import pytest

from tests.helpers import ROOT, python


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "reader", ["idx", "checkpoint", pytest.param("pytorch", marks=pytest.mark.slow)]
)
def test_damaged_files_give_only_clear_errors(reader):
    result = python(ROOT / "tests/programs/fuzz_readers.py", reader, 2000)
    assert result.returncode == 0, result.stderr
    read, refused = map(int, result.stdout.split()[::2])
    assert read > 20 and refused > 1000
