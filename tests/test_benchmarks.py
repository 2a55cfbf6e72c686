"""The op benchmark has a row for each public name, and its rows run. Nothing here is timed."""

import re

import pytest

import needle as ndl
from benchmarks.contestants.ops import time_row
from benchmarks.op_races import OURS, rows_by_group
from needle import nn

GROUPS = rows_by_group()
ROWS = [row for rows in GROUPS.values() for row in rows]
# Types, settings and base classes, which compute nothing, and tools that run other code.
NOT_OPS = """
    Dataset Device LRScheduler Module ModuleDict ModuleList Optimizer Parameter ParameterList
    TensorOp autocast backward bool cached_data cpu_numpy cuda data device enable_grad functional
    get_num_threads get_rng_state init int64 manual_seed no_grad ops outputs realize_cached_data
    result_class retain_grad retains_grad set_num_threads set_rng_state
    detect_anomaly draw explain gradcheck profile grad hessian jacobian jit jvp value_and_grad vjp
    register_hook load save load_mnist parse_mnist MNISTDataset
"""


def names_in(library):
    return {name for row in ROWS for name in re.findall(r"\w+", row.get(library, ""))}


def test_every_public_name_has_a_row():
    public = {name for x in (ndl, nn, nn.functional, ndl.optim, ndl.data) for name in x.__all__}
    public |= {name for name in dir(ndl.Tensor) if not name.startswith("_")}
    assert public - names_in("needle") - set(NOT_OPS.split()) == set()


@pytest.mark.parametrize("library", OURS)
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.filterwarnings("ignore")
def test_the_rows_run(group, library, native):
    def run_twice(function):
        function(), function()
        return 1.0

    for row in GROUPS[group]:
        if library in row:
            assert time_row(library, "small", row[library], run_twice).forward == 1
