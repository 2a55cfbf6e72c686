"""The keywords, dtypes and settings of `torch`, and how its functions do under `compile`."""

import copy
import pickle

import numpy as np
import pytest

import needle as ndl
import needle.torch as ours
from tests.helpers import close, identical


def test_a_dtype_stands_for_numpys():
    x = ours.ones(2)
    assert x.dtype is ours.float32 is copy.deepcopy(x.dtype) is pickle.loads(pickle.dumps(x.dtype))
    assert x.dtype == np.float32 and ndl.float32 == x.dtype != ours.float64
    assert {ndl.float32: 1}[x.dtype] and isinstance(x.dtype, ours.dtype)
    assert np.zeros(1, ours.long).dtype == ndl.zeros(1, dtype=ours.long).dtype == np.int64
    assert ours.finfo(x.dtype).eps == 2**-23 and ours.iinfo(ours.uint8).max == 255
    assert type(ndl.ones(2).to(x.dtype).dtype) is type(ndl.float32)


@pytest.fixture
def restored(torch):
    yield
    ours.set_default_device(None)
    for library in ours, torch:
        library.set_default_dtype(library.float32)


UNDER_FLOAT64 = """
torch.tensor(0.1), torch.tensor([0.1, 1]), torch.Tensor([0.1]), torch.as_tensor([0.1]), torch.tensor([1])
torch.zeros(1), torch.ones(1), torch.eye(2), torch.full((1,), 0.1), torch.full((1,), 1), torch.ones_like(f)
torch.arange(3), torch.arange(0, 1, 0.3), torch.linspace(0, 1, 4), torch.rand(2), torch.randn(20)
i / 3, i / i, 1 / i, i * 0.1, 0.1 - i, i**0.3, i.add(0.1), i.clamp(1.1), i.fmod(0.7), f * 0.1, f / i
i.exp(), i.log(), i.sqrt(), i.rsqrt(), i.sin(), i.tan(), i.sigmoid(), i.log2(), i.reciprocal()
torch.where(i > 1, 0.1, 0), torch.where(i > 1, i, 0.1), torch.normal(0, 1, (2,)), torch.FloatTensor([1])
*nn.Linear(2, 2).parameters(), *nn.Conv1d(1, 1, 2).parameters(), *nn.GRU(1, 1).parameters()
*nn.BatchNorm1d(2).buffers(), nn.Embedding(2, 2).weight, nn.LayerNorm(2, dtype=torch.float).weight
""".strip()  # noqa: E501


@pytest.mark.parametrize("source", UNDER_FLOAT64.splitlines())
def test_the_default_dtype_can_be_float64(source, torch, restored, backend):
    def results(library):
        library.set_default_dtype(library.float64)
        library.manual_seed(0)
        i = library.tensor([1, 2, 7])
        return eval(f"({source})", {"torch": library, "nn": library.nn, "i": i, "f": i.float()})

    for a, b in zip(results(ours), results(torch), strict=True):
        assert str(a.dtype) == str(b.dtype)
        close(a, b, 1e-12 if a.dtype == ours.float64 else 1e-6)
    assert ndl.zeros(1).dtype == ndl.float32


def test_a_replay_notices_a_new_default_dtype(restored, replaying):
    @ours.compile
    def third(i):
        return i / 3 + ours.ones(1) + ours.zeros(1, dtype=ours.int32).to(i.dtype)

    for dtype in [ours.float32] * 4 + [ours.float64] * 4:
        ours.set_default_dtype(dtype)
        assert third(ours.tensor([1])).dtype is dtype
    assert third.counts["replayed"] >= 2


def test_new_tensors_and_layers_go_to_the_default_device(restored, native):
    x, device = ours.ones(1), ndl.device("sealed")
    ours.set_default_device(device)
    made = ours.ones(1), ours.tensor([1]), ours.randn(1), ours.linspace(0, 1, 2), ours.arange(2)
    layers = ours.nn.Linear(1, 1), ours.nn.BatchNorm1d(1)
    made += tuple(y for layer in layers for y in layer.state_dict().values())
    assert {y.device for y in made} == {device} == {ours.get_default_device()}
    assert ours.ones_like(x).device is x.to(ours.float64).device is ndl.cpu()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("torch.exp(x.requires_grad_(), out=torch.ones(2))", "no part in the graph"),
        ("torch.exp(x, out=torch.ones(3))", "has the shape"),
        ("torch.exp(x, out=x.long())", "holds torch.int64"),
        ("torch.sort(x, dim=0, axis=0)", "multiple values"),
        ("x[0].sum(1)", "out of range"),
        ("x.index_add(0, torch.tensor([-1]), x[:1])", "out of"),
        ("x.index_add_(0, torch.tensor([0]), x)", "needs"),
        ("x.index_fill(0, x, 1)", "vector of integers"),
        ("torch.linspace(0, 1, -1)", "from 0 up"),
        ("x.unfold(0, 3, 1)", "do not fit"),
        ("x.long().fmod(0)", "divided by zero"),
        ("(x / 0).histc()", "not finite"),
        ("x.requires_grad_().unique().sum().backward()", "unique has no gradient"),
        ("x.contiguous(memory_format=torch.channels_last)", "4 axes"),
        ("torch.set_default_device('mps')", "only 'cpu' and 'cuda'"),
        ("((y := x.requires_grad_().sum()).backward(), y.grad_fn.next_functions)", "freed"),
    ],
)
def test_a_mistake_is_explained(source, words):
    with pytest.raises(Exception, match=words):
        eval(source, {"torch": ours, "x": ours.ones(2)})


DIFFERENTIABLE = [
    lambda x, i: x.fmod(x[0] / 3 + 0.1),
    lambda x, i: x.unfold(1, 2, 1) * x.unfold(1, 3, 2).sum() + x.unfold(1, 1, 3).sum(),
    lambda x, i: x.index_add(1, i, x[:, :3].exp(), alpha=2),
    lambda x, i: x.index_fill(1, i, x[0, 0] ** 2),
    lambda x, i: ours.addmm(x[0], x.T, x, beta=0.5, alpha=3).movedim(0, 1),
]


@pytest.mark.parametrize("function", DIFFERENTIABLE)
def test_gradients_are_right_to_second_order(function, backend):
    x, i = np.random.uniform(1, 2, (3, 4)), ours.tensor([3, 0, 3])

    def slope(values):
        x = ours.tensor(values, requires_grad=True)
        return x, ours.autograd.grad(function(x, i).sin().sum(), x, create_graph=True)[0]

    leaf, first = slope(x)
    direction = np.random.normal(size=x.shape)
    (second,) = ours.autograd.grad(first, leaf, ours.tensor(direction))
    step = 1e-7 * direction
    close(second, (slope(x + step)[1] - slope(x - step)[1]) / 2e-7, 1e-4)


@pytest.mark.parametrize(
    "function",
    [
        *DIFFERENTIABLE,
        lambda x, i: ours.add(input=x, other=x, out=ours.empty(3, 4)).sort(axis=0).values,
        lambda x, i: x.clone().index_add_(1, i, x[:, :3]).index_fill_(1, i[:1], 2),
        lambda x, i: x.histc(3) + x.histogram(3).hist + x.isclose(x.round(), 0.3).sum(),
        lambda x, i: x[None, None].to(ours.float64, memory_format=ours.channels_last).sinh(),
        lambda x, i: x.mul(2).abs_().div_(3, rounding_mode="trunc").max(1).values + i / i.numel(),
        lambda x, i: (x * ours.ones(4, requires_grad=True)).detach_(),
    ],
)
def test_a_replay_gives_the_eager_result(function, replaying):
    compiled = ours.compile(function)
    for _ in range(5):
        x, i = ours.randn(3, 4), ours.randint(4, (3,))
        identical(compiled(x, i), function(x, i))
    assert compiled.counts["replayed"] >= 2


@pytest.mark.parametrize("function", [ours.unique, ours.bincount])
def test_a_result_whose_shape_depends_on_values_is_not_replayed(function, native):
    compiled = ours.compile(lambda labels: function(labels))
    with pytest.warns(UserWarning, match=function.__name__):
        for n in range(1, 6):
            assert len(compiled(ours.arange(5) % n)) == n
