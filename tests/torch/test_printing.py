"""Tensors print as they do in PyTorch, to the character."""

import re

import numpy as np
import pytest

import needle.torch as ours

SHAPES = [(), (1,), (7,), (40,), (1001,), (3, 4), (2, 30), (2, 2, 9), (0,), (2, 0)]
SHAPES += [(7, 200), (7, 2, 8, 10)]
OPTIONS = [
    {},
    dict(precision=2, sci_mode=False),
    dict(sci_mode=True, linewidth=30),
    dict(edgeitems=2, threshold=20, linewidth=61),
    dict(edgeitems=0, threshold=5),
    dict(profile="short"),
    dict(profile="full", precision=0),
]


def arrays():
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        x = rng.normal(size=shape)
        special = np.where(
            rng.random(shape) < 0.3, rng.choice([np.nan, -np.inf, 0, -0.0], shape), x
        )
        for values in x, x * 1e-5, x * 300, np.round(x * 20), np.round(x * 1e9), x * 0, special:
            yield np.asarray(values, np.float32)
        yield from (np.asarray(np.abs(x) * 40).astype(kind) for kind in ("f8", "i8", "i4", "u1"))
        yield np.asarray(x > 0)


@pytest.fixture
def both(torch):
    yield ours, torch
    for library in ours, torch:
        library.set_printoptions(profile="default")
        library.set_default_dtype(library.float32)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_values_print_as_in_pytorch(options, both):
    for library in both:
        library.set_printoptions(**options)
    for values in arrays():
        if values.size < 100 or "profile" not in options:
            mine, theirs = (
                repr(x.tensor(values, requires_grad=values.dtype.kind == "f")) for x in both
            )
            assert mine == theirs


def test_suffixes_wrap_where_pytorchs_do(both):
    for width in range(20, 70):
        for library in both:
            library.set_printoptions(linewidth=width)
        mine, theirs = (repr(x.ones(2, 3, dtype=x.double, requires_grad=True)) for x in both)
        assert mine == theirs


@pytest.mark.parametrize(
    "source",
    [
        "torch.nn.Parameter(x), torch.nn.Parameter(x, False)",
        "x.max(1), x.min(dim=0), x.sort(), torch.topk(x, 1), x.histogram(2)",
        "x.dtype, torch.long, torch.bool, torch.bfloat16, x.shape, torch.channels_last",
        "f'{x} {x[0, 0]} {x[0, 1]:.2f} {x.dtype}'",
        "torch.linspace(-1, 1, 21), torch.linspace(0, 1, 7), torch.arange(0, 1, 0.1)",
        "torch.set_default_dtype(torch.float64), x, x.double(), x[:0]",
        "x.requires_grad_().exp()",
    ],
)
def test_other_things_print_as_in_pytorch(source, both, backend):
    mine, theirs = (
        repr(eval(source, {"torch": library, "x": library.tensor([[1, 2.5], [-3, 0]])}))
        for library in both
    )
    assert mine == re.sub(r"Backward\d", "", theirs)
