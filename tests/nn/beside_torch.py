"""Runs a layer beside PyTorch's, from the same weights."""

import copy

import numpy as np
import pytest

import needle as ndl
from tests.helpers import as_numpy, close, identical

torch = pytest.importorskip("torch")


def tensors_in(result):
    if isinstance(result, tuple | list):
        return [x for part in result for x in tensors_in(part)]
    return [] if result is None else [result]


def call_plainly(layer, *inputs):
    return layer(*inputs)


def loss_of(result):
    return sum((y + 0.3).sin().mean() for y in tensors_in(result))


def twins(make):
    """Both layers in float64, with weights stirred so that none is still all ones or zeros."""
    torch.manual_seed(0)
    ours, theirs = make(ndl.nn).double(), make(torch.nn).double()
    for weight in theirs.parameters():
        weight.data += torch.randn_like(weight) / 10
    ours.load_state_dict(theirs.state_dict(), layout="torch")
    assert [x for x, _ in ours.named_parameters()] == [x for x, _ in theirs.named_parameters()]
    return ours, theirs


def converted(lib, arrays):
    return [lib.tensor(a, requires_grad=a.dtype.kind == "f") for a in arrays]


def train_step(layer, call, optimizer, inputs):
    optimizer.zero_grad()
    result = call(layer, *inputs)
    loss_of(result).backward()
    optimizer.step()
    return tensors_in(result)


def second_derivatives(lib, layer, call, arrays):
    inputs = converted(lib, arrays)
    floats = [x for x in inputs if x.requires_grad]
    loss = loss_of(call(layer, *inputs))
    first = lib.autograd.grad(loss, [*floats, *layer.parameters()], create_graph=True)
    return lib.autograd.grad(sum((g * g).sum() for g in first), floats) if floats else []


def follows_torch(make, draw, call=call_plainly):
    """Compare 20 steps of training, evaluation and second derivatives; and jit with eager.

    `make(nn)` builds the layer, `draw()` gives its inputs, and `call(layer, *tensors)` runs it.
    """
    ours, theirs = twins(make)
    trained = list(ours.parameters())
    optimizers = [
        lib.optim.SGD(list(layer.parameters()), lr=0.1) if trained else Idle()
        for lib, layer in ((ndl, ours), (torch, theirs))
    ]
    for _ in range(20 if trained else 2):
        arrays, seen = draw(), []
        for lib, layer, optimizer in zip((ndl, torch), (ours, theirs), optimizers, strict=True):
            inputs = converted(lib, arrays)
            results = train_step(layer, call, optimizer, inputs)
            seen.append(results + [x.grad for x in inputs if x.requires_grad])
        all_close(*seen)
    learnt = copy.deepcopy(ours)
    learnt.load_state_dict(theirs.state_dict(), layout="torch")
    all_close(ours.state_dict().values(), learnt.state_dict().values())
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = second_derivatives(torch, theirs, call, arrays)
    all_close(second_derivatives(ndl, ours, call, arrays), expected)
    all_close(
        tensors_in(call(ours.eval(), *converted(ndl, arrays))),
        tensors_in(call(theirs.eval(), *converted(torch, arrays))),
    )
    replays_exactly(make, draw, call)


class Idle:
    """Stands for the optimizer of a layer that has no parameters."""

    def zero_grad(self):
        pass

    step = zero_grad


def all_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert as_numpy(a).dtype == as_numpy(b).dtype
        close(a, b, 1e-8)


def replays_exactly(make, draw, call=call_plainly):
    """In float32, a jitted step gives the eager step's results, input gradients and weights."""
    if ndl.device() == ndl.cpu_numpy():
        return
    batches = [[a.astype("f") if a.dtype.kind == "f" else a for a in draw()] for _ in range(4)]
    first, runs = make(ndl.nn), []
    for wrap in (lambda step: step), ndl.jit:
        layer = copy.deepcopy(first)
        optimizer = ndl.optim.SGD(layer.parameters(), lr=0.1) if layer.parameters() else None

        @wrap
        def step(inputs, layer=layer, optimizer=optimizer):
            inputs = [x.detach().requires_grad_(x.dtype.kind == "f") for x in inputs]
            results = tensors_in(call(layer, *inputs))
            loss_of(results).backward()
            if optimizer:
                optimizer.step()
            return results + [x.grad for x in inputs if x.requires_grad]

        ndl.manual_seed(1)
        results = [y.numpy() for batch in batches for y in step(list(map(ndl.tensor, batch)))]
        runs.append([*results, *layer.state_dict().values()])
    assert step.counts["replayed"] == 2
    for eager, replayed in zip(*runs, strict=True):
        assert eager.dtype == np.float32
        identical(replayed, eager)


def normal(*shapes):
    return lambda: [np.random.standard_normal(shape) for shape in shapes]


def starts_like_torch(make):
    """Each parameter has the range and the spread of PyTorch's. The layer must be large."""
    torch.manual_seed(0)
    ours, theirs = make(ndl.nn), make(torch.nn)
    for (name, a), b in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        a, b = as_numpy(a), as_numpy(b)
        assert a.dtype == b.dtype and a.size == b.size, name
        for measure in np.std, lambda x: np.quantile(abs(x), 0.9):
            assert measure(a) == pytest.approx(measure(b), rel=0.15), name
