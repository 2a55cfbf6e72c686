"""The rules that keep the core small: one door for ops, no state in them, and layers."""

import ast
import copy
import re

import numpy as np
import pytest

import needle as ndl
from needle import nn
from needle.autograd import KernelOp
from needle.autograd.listener import Listener
from needle.autograd.modes import listening
from needle.backend.protocol import KERNELS
from tests.helpers import ROOT, identical, leaf
from tests.ops.op_table import CASES

LAYERS = [
    ("utils",),
    ("backend", "backend_cpu"),
    ("autograd",),
    ("fusion",),
    ("ops",),
    ("transforms", "init", "serialization"),
    ("tracing",),
    ("nn", "optim", "data"),
    ("debug", "distributed"),
    ("apps",),
    ("torch",),
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}
SOURCES = sorted(set((ROOT / "needle").rglob("*.py")) - {ROOT / "needle/__init__.py"})


def layer_of(path):
    return path.relative_to(ROOT / "needle").parts[0].removesuffix(".py")


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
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
    assert upward == [("methods.py", "needle.ops")]  # for type checkers alone
    library = [path for path in SOURCES if layer_of(path) != "torch"]
    looking_up_late = {path.name for path in library if "needle" in imported(path)}
    assert looking_up_late == {"methods.py", "operators.py", "leaf_methods.py", "readers.py"}


def test_nothing_below_jit_knows_of_it():
    below = [x for x in SOURCES if layer_of(x) not in ("tracing", "debug", "distributed", "torch")]
    words = re.compile(r"\b(jit|jitted|recording|replay)\b", re.I)
    assert [path.name for path in below if words.search(path.read_text())] == []


def test_the_apps_use_public_names_only():
    public = {f"needle.{name}" for name in ndl.__all__}
    public |= {f"needle.data.{name}" for name in ndl.data.__all__}
    used = {name for path in (ROOT / "apps").glob("*.py") for name in imported(path)}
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


def test_a_listener_can_run_a_whole_program_again():
    class Tape(Listener):
        def computed(self, op, inputs, node):
            tape.append((op, inputs, node))

    def program(x):
        gradient = ndl.grad(lambda w: (x[1:] @ w).softmax()[0, 0])(x.detach()[0, :, None] * x[0])
        return ndl.where(gradient > 0, gradient, x[[0, 0]].abs().max(dim=0).values)

    tape, x, other = [], ndl.randn(3, 4), ndl.randn(3, 4)
    with listening(Tape()):
        result = program(x)
    again = {x: other}
    for op, inputs, node in tape:
        again[node] = op(*(again.get(a, a) for a in inputs))
    identical(again[result], program(other))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_ops_hold_no_state(case, monkeypatch):
    call, ran = KernelOp.__call__, []

    def checked(op, *inputs):
        before = dict(vars(op))
        ran.append(call(op, *inputs))
        assert vars(op).keys() == before.keys()
        assert all(vars(op)[name] is value for name, value in before.items())
        return ran[-1]

    monkeypatch.setattr(KernelOp, "__call__", checked)
    inputs = [leaf(np.random.uniform(*case.domain, shape)) for shape in case.shapes[0]]
    result = case.function(*inputs)
    result.backward()
    assert any(x is result for x in ran)
