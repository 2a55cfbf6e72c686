"""The rules that keep the core small: one door for ops, no state in them, and layers."""

import ast
import copy
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import needle as ndl
from needle import nn
from needle.autograd import KernelOp, inplace
from needle.autograd.listener import Listener
from needle.autograd.modes import listening
from needle.autograd.primitives import Upload
from needle.autograd.tuples import as_tuple
from needle.backend.protocol import KERNELS
from needle.utils import trees
from tests.helpers import ROOT, identical, leaf, python
from tests.ops.op_table import CASES

LAYERS = [
    ("utils",),
    ("backend", "backend_cpu"),
    ("autograd",),
    ("fusion",),
    ("ops",),
    ("numpy_adapter",),
    ("transforms", "linalg", "init", "serialization"),
    ("tracing",),
    ("nn", "optim", "data"),
    ("debug", "distributed"),
    ("apps",),
    ("torch",),
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}
PACKAGES = str(Path(np.__file__).parents[1])
SOURCES = sorted(set((ROOT / "needle").rglob("*.py")) - {ROOT / "needle/__init__.py"})


def layer_of(path):
    return path.relative_to(ROOT / "needle").parts[0].removesuffix(".py")


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_imports_point_down():
    upward = [
        (path.name, name)
        for path in SOURCES
        for name in imported(path)
        if name.startswith("needle.") and HEIGHT[name.split(".")[1]] > HEIGHT[layer_of(path)]
    ]
    assert upward == [("tensor.py", "needle.ops.methods.Methods")]  # for type checkers alone


def test_only_the_core_looks_anything_up_late():
    core = ROOT / "needle/autograd"
    late = {x.name for x in core.glob("*.py") if {"needle", "needle.autograd"} & set(imported(x))}
    assert late == {"tensor.py", "op.py", "backward.py"}


def functions_run_by(program):
    """The files and names of needle's functions, less comprehensions, that a program runs."""
    found = set()

    def note(frame, event, _):
        path, name = Path(frame.f_code.co_filename), frame.f_code.co_qualname
        if event == "call" and path.is_relative_to(ROOT / "needle") and not name.endswith(">"):
            found.add((path.relative_to(ROOT / "needle"), name))

    sys.setprofile(note)
    try:
        program()
    finally:
        sys.setprofile(None)
    return found


def test_the_ordinary_path_enters_no_special_case(native, monkeypatch):
    x = leaf(3.0)
    monkeypatch.setattr(inplace, "stale_views", {})  # those of earlier tests
    files = {path.name for path, _ in functions_run_by(lambda: (x * x).backward())}
    assert x.grad.item() == 6 and {"tensor.py", "op.py", "backward.py"} < files
    special_cases = "course", "custom", "inplace", "lazy", "listener", "mirrors", "tuples"
    assert files.isdisjoint(f"{name}.py" for name in special_cases)


def test_the_library_works_without_the_layers_that_listen_to_it(tmp_path):
    """Train in a copy that has no jit, debugging tools, MPI or PyTorch adapter to import."""
    left_out = shutil.ignore_patterns("tracing", "debug", "distributed.py", "torch", "*.gz")
    shutil.copytree(ROOT / "needle", tmp_path / "needle", ignore=left_out)
    (tmp_path / "needle/__init__.py").write_text("")
    (tmp_path / "train.py").write_text(
        "from needle import nn, optim\n"
        "from needle.ops.random import randint, randn\n"
        "model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 2))\n"
        "optimizer = optim.Adam(model.parameters())\n"
        "nn.SoftmaxLoss()(model(randn(8, 3)), randint(2, (8,))).backward()\n"
        "optimizer.step()\n"
        "print(nn.__file__)"
    )
    result = python("-S", tmp_path / "train.py", NEEDLE_BACKEND="cpu_numpy", PYTHONPATH=PACKAGES)
    assert result.stdout.startswith(str(tmp_path)), result.stderr


def test_the_core_knows_its_listeners_by_their_hooks_alone():
    hooks = {name for name, member in vars(Listener).items() if callable(member)}
    used = {
        node.attr
        for path in SOURCES
        if layer_of(path) not in ("tracing", "debug", "distributed")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "listener"
    }
    assert "computed" in used and used <= hooks


def test_the_apps_use_public_names_only():
    public = {f"needle.{name}" for name in ndl.__all__}
    public |= {f"needle.data.{name}" for name in ndl.data.__all__}
    used = {name for path in (ROOT / "apps").rglob("*.py") for name in imported(path)}
    assert {x for x in used if re.match(r"needle\.(?!apps\.)", x)} - public == set()


def train_a_little():
    model = nn.Sequential(
        nn.Embedding(5, 36), nn.Dropout(0.5), nn.Linear(36, 36), nn.BatchNorm1d(36), nn.GELU()
    )
    for optimizer in ndl.optim.AdamW(model.parameters()), ndl.optim.SGD(model.parameters(), 1, 0.9):
        images = model(ndl.randint(5, (4,))).reshape(4, 1, 6, 6)
        maps = ndl.max_pool2d(ndl.conv2d(images, ndl.rand(3, 1, 3, 3)), 4)
        logits = maps.flatten(1)[[0, 1, 2]][:2] + ndl.one_hot(3, [0, 1])
        nn.SoftmaxLoss()(logits, np.array([0, 2])).backward()
        ndl.optim.clip_grad_norm(model.parameters(), 1)
        optimizer.step()
        optimizer.lr = 0.5
    x = copy.deepcopy(model.state_dict()["0.weight"])
    x.data = ndl.Tensor(np.ones((5, 36))).detach()
    x[[0], 1:] = x[1, 1:]


def test_every_kernel_runs_inside_an_op(backend, monkeypatch):
    train_a_little()  # Constants are made once, beforehand.
    heard, ran, device = [], [], ndl.device()

    class Counter(Listener):
        def wrap_kernel(self, device, name, kernel):
            def count(*args):
                before = len(ran)
                result = kernel(*args)
                heard.extend(ran[before:])
                return result

            return count

    def counting(name, kernel):
        return lambda *args: ran.append(name) or kernel(*args)

    for name in KERNELS:
        monkeypatch.setattr(device, name, counting(name, getattr(device, name)))
    with listening(Counter()):
        train_a_little()
    assert heard == ran and set(ran) == set(KERNELS)


def transform(x):
    gradient = ndl.grad(lambda w: (x[1:] @ w).softmax()[0, 0])(x.detach()[0, :, None] * x[0])
    return ndl.where(gradient > 0, gradient, x[[0, 0]].abs().max(dim=0).values)


def cross_entropy(x):
    return ndl.grad(lambda z: nn.SoftmaxLoss()(z * z, [0, 3, 1]))(x)


def recurrent(x):
    return ndl.grad(lambda steps: sum(y.sum() for y in LSTM(steps[:, None])[1]))(x)


def in_place(x):
    def loss(g):
        h = g.sin()
        h *= g
        h += g
        h[1, [0, 2]] = g[0, :2]
        return (h * h).sum()

    return ndl.grad(loss)(x)


LSTM = nn.LSTM(4, 5, device="cpu")


@pytest.mark.parametrize("program", [transform, cross_entropy, recurrent, in_place])
def test_a_listener_can_run_a_whole_program_again(program, native):
    class Tape(Listener):
        def computed(self, op, inputs, result):
            tape.append((op, inputs, as_tuple(result)))

    tape, x, other = [], ndl.randn(3, 4), ndl.randn(3, 4)
    with listening(Tape()):
        result = program(x)
    again = {x: other}
    with ndl.no_grad():
        for op, inputs, outputs in tape:
            new = as_tuple(op(*(again.get(a, a) for a in inputs)))
            again.update(zip(outputs, new, strict=True))
    identical(again[result], program(other))


@pytest.fixture
def ops_that_ran(monkeypatch):
    """Checks that each op holds only settings, and that running it leaves them as they are."""
    call, results = KernelOp.__call__, []

    def checked(op, *inputs):
        before = dict(vars(op))
        held = [x for x in trees.leaves(before) if isinstance(x, ndl.Tensor | np.ndarray)]
        assert not held or isinstance(op, Upload), op  # whose array is a constant from outside
        results.append(call(op, *inputs))
        assert vars(op).keys() == before.keys()
        assert all(vars(op)[name] is value for name, value in before.items())
        return results[-1]

    monkeypatch.setattr(KernelOp, "__call__", checked)
    return results


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_ops_hold_only_settings(case, ops_that_ran):
    inputs = [leaf(np.random.uniform(*case.domain, shape)) for shape in case.shapes[0]]
    result = case.function(*inputs)
    result.backward()
    assert any(x is result for x in trees.leaves(ops_that_ran))


@pytest.mark.parametrize(
    "program", [cross_entropy, recurrent, in_place, lambda x: train_a_little()]
)
def test_the_ops_of_layers_and_losses_hold_only_settings(program, ops_that_ran, native):
    program(ndl.randn(3, 4))
    assert len(ops_that_ran) > 5
