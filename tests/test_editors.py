"""What an editor and `help` make of needle."""

import inspect
import re
import sys

import pytest

import needle as ndl
import needle.torch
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

TORCH_PROGRAM = """\
import needle.torch as torch
import needle.torch.nn.functional as F
from needle.torch import nn, optim
from needle.torch.utils.data import DataLoader, Dataset, TensorDataset

class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3, padding=1, padding_mode="zeros")
        self.rest = nn.Sequential(nn.BatchNorm2d(4), nn.MaxPool2d(2, ceil_mode=False), nn.ReLU())
        self.head = nn.Linear(16, 3, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.rest(F.relu(self.conv(x)))
        return F.log_softmax(self.head(x.view(x.size(0), -1)), dim=1)

class Squares(Dataset[int]):
    def __getitem__(self, index: int) -> int:
        return index**2

x = torch.randn(2, 3, requires_grad=True, dtype=torch.float32)
x.mul(2).exp().t().mm(x).sum(dim=0, keepdim=True).clamp_(min=0).mean().backward()
(1 - x @ x.T / 2).detach().float().neg().max(dim=1).values.sub(1)
torch.cat([torch.exp(x), -x[0, None]]).to("cpu").narrow(0, 0, x.shape[0]).numpy()
nn.Tanh()(x).reshape(3, 2).permute(1, 0).mul(2)
x += torch.FloatTensor([1]).mul(2)
model = Net().to(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
optimizer = optim.Adam(model.parameters(), lr=1e-3, fused=True)
schedule = optim.lr_scheduler.StepLR(optimizer, 2)
for images, labels in DataLoader(TensorDataset(x, x), batch_size=2, shuffle=True):
    nn.CrossEntropyLoss(label_smoothing=0.1)(model(images), labels).div(2).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
with torch.no_grad():
    output, (h, c) = nn.LSTM(3, 4, batch_first=True)(x)
    nn.init.kaiming_normal_(model.head.weight, mode="fan_out")
nn.Linear(3, 1, bais=False)  # wrong
nn.Conv2d(1, 4, kernel=3)  # wrong
nn.ReLU(in_place=True)  # wrong
nn.Linaer(3, 1)  # wrong
x.mull(2)  # wrong
x.mul(2).bakward()  # wrong
(x + 1).sum(dims=1)  # wrong
model(x).bakward()  # wrong
nn.Tanh()(x).bakward()  # wrong
F.rellu(x)  # wrong
F.cross_entropy(x, x, reducton="sum")  # wrong
torch.zerros(2)  # wrong
torch.zeros(2, dtyp=torch.long)  # wrong
optim.SGD(model.parameters(), lr=0.1, momentun=0.9)  # wrong
optim.Adamm(model.parameters())  # wrong
DataLoader(Squares(), shufle=True)  # wrong
"""


@pytest.mark.slow
@pytest.mark.parametrize("program", [PROGRAM, TORCH_PROGRAM], ids=["needle", "torch"])
@pytest.mark.parametrize(
    ("checker", "flags"),
    [("mypy", []), ("basedpyright", ["--level", "error", "--pythonpath", sys.executable])],
)
def test_a_type_checker_in_another_folder_finds_just_the_mistakes(
    program, checker, flags, tmp_path, monkeypatch
):
    pytest.importorskip(checker)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "program.py").write_text(program)
    (tmp_path / "pyrightconfig.json").write_text('{"typeCheckingMode": "standard"}')
    report = python("-m", checker, *flags, "program.py").stdout
    found = {int(line) for line in re.findall(r"program\.py:(\d+).* error:", report)}
    wrong = {i for i, line in enumerate(program.splitlines(), 1) if line.endswith("# wrong")}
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


def test_help_shows_the_arguments_of_pytorchs_layers_and_optimizers():
    nn, optim = needle.torch.nn, needle.torch.optim
    members = [getattr(module, name) for module in (nn, optim) for name in module.__all__]
    signatures = {x.__name__: str(inspect.signature(x)) for x in members if inspect.isclass(x)}
    variadic = {name for name, signature in signatures.items() if "*args" in signature}
    assert variadic == {"Identity", "Sequential"}  # as in PyTorch
    assert "kernel_size" in signatures["Conv2d"] and "nesterov" in signatures["SGD"]
