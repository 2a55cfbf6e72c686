"""What an editor and `help` make of needle."""

import inspect
import re
import sys

import pytest

import needle as ndl
from tests.helpers import python

PROGRAM = """\
import needle as ndl
from needle import nn

class Pair(nn.Module):
    def forward(self, x: ndl.Tensor, twice: bool = False) -> tuple[ndl.Tensor, int]:
        return x, 1

    @ndl.jit
    def half(self, x: ndl.Tensor) -> ndl.Tensor:
        return x / 2

@ndl.jit
def step(x: ndl.Tensor, scale: float) -> ndl.Tensor:
    return x * scale

x = ndl.randn(2, 3, requires_grad=True)
model = nn.Sequential(nn.Linear(3, 1)).to("cpu").eval()
(1 - model(x) @ x[:1]).sum(axis=1).max(dim=0).values.backward()
Pair()(x, twice=True)[0].backward()
Pair().half(step(x, 2.0)).backward()
ndl.distributed.DataParallel(ndl.optim.SGD(model.parameters()))
x.max(1).values.topk(1).indices.clamp(0).sum().max(x).backward()
x.max(1).backward()  # wrong
x.gather(1)  # wrong
x.tril().bakward()  # wrong
x.sum(axs=1)  # wrong
x.max(axs=1)  # wrong
model(x).bakward()  # wrong
nn.Linear(3, 1)(x).bakward()  # wrong
(x + 1).bakward()  # wrong
ndl.nonexistent  # wrong
ndl.zeros(2, dtyp="float64")  # wrong
nn.LayerNorm(4, nonsense=1)  # wrong
Pair()(x, thrice=True)  # wrong
Pair()(x).backward()  # wrong
Pair().half(x).bakward()  # wrong
step(x)  # wrong
step(x, 2.0).bakward()  # wrong
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("checker", "flags"),
    [("mypy", []), ("basedpyright", ["--level", "error", "--pythonpath", sys.executable])],
)
def test_a_type_checker_in_another_folder_finds_just_the_mistakes(
    checker, flags, tmp_path, monkeypatch
):
    pytest.importorskip(checker)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "pyrightconfig.json").write_text('{"typeCheckingMode": "standard"}')
    report = python("-m", checker, *flags, "program.py").stdout
    found = {int(line) for line in re.findall(r"program\.py:(\d+).* error:", report)}
    wrong = {i for i, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert found == wrong, report


def public_things():
    for module in ndl, ndl.nn, ndl.nn.functional, ndl.optim, ndl.data:
        for name in module.__all__:
            yield name, getattr(module, name)
    for kind in ndl.Tensor, ndl.nn.Module, ndl.optim.Optimizer:
        for name, value in inspect.getmembers(kind):
            if not name.startswith("_"):
                yield f"{kind.__name__}.{name}", value


def test_every_public_function_and_class_has_help():
    described = (inspect.isfunction, inspect.isclass, lambda x: isinstance(x, property))
    things = [(name, x) for name, x in public_things() if any(test(x) for test in described)]
    assert len(things) > 200
    assert [name for name, x in things if not x.__doc__] == []
    assert "keepdims" in inspect.signature(ndl.ones(1).sum).parameters
