"""A Hypothesis strategy for small programs that run alike on needle and on PyTorch."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import needle as ndl

SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, np.inf, -np.inf, np.nan]


def axis(a, k):
    return k % a.ndim


def reduction(name, torch_name=None, **options):
    def apply(lib, a, b, k):
        function = getattr(lib, torch_name if lib is not ndl and torch_name else name)
        named = {"axes": axis(a, k)} if lib is ndl else {"dim": axis(a, k)}
        return function(a, keepdim=k % 2 == 0, **named, **options)

    return apply


def image(a):
    return a.reshape((1,) * (4 - a.ndim) + tuple(a.shape))


def same_dtype(a, b):
    return (a, b) if a.dtype == b.dtype else (a.double(), b.double())


def pad(lib, a, b, k):
    if lib is not ndl:
        return lib.nn.functional.pad(a, (k % 2, 1))
    return ndl.pad(a, [(0, 0)] * (a.ndim - 1) + [(k % 2, 1)])


def conv2d(lib, a, b, k):
    if image(a).shape[1] == 0:
        raise ValueError("PyTorch gives no output channels for no input channels")
    return lib.conv2d(*map(image, same_dtype(a, b)), None, 1 + k % 2, 1)


def cross_entropy(lib, a, b, k):
    logits = a.flatten(1) if a.ndim > 1 else a.reshape(1, a.numel())
    labels = lib.arange(len(logits), device=a.device) * 0
    # Adding 0 turns PyTorch's loss of -0 into 0.
    return lib.nn.functional.cross_entropy(logits, labels, reduction="none") + 0.0


UNARY = [
    "exp",
    "log",
    "sqrt",
    "abs",
    "sin",
    "cos",
    "tanh",
    "sigmoid",
    "erf",
    "squeeze",
    "flatten",
]
BINARY = ["add", "subtract", "multiply", "divide", "pow", "maximum", "minimum"]

# Each takes the library, two earlier values and a small integer.
STEPS = {
    **{name: lambda lib, a, b, k, name=name: getattr(lib, name)(a) for name in UNARY},
    **{name: lambda lib, a, b, k, name=name: getattr(lib, name)(a, b) for name in BINARY},
    **{name: reduction(name) for name in ("sum", "mean", "var", "logsumexp")},
    "max": reduction("max", "amax"),
    "min": reduction("min", "amin"),
    "relu": lambda lib, a, b, k: a.relu() + 0.0,  # PyTorch keeps the sign of -0
    "negate": lambda lib, a, b, k: -a,
    "scalars": lambda lib, a, b, k: [a + 1.5, 2 - a, a * -3, a / 4, 1 / a, a * 0][k],
    "power_scalar": lambda lib, a, b, k: a ** [0, 1, 2, 3, -1, 1.5][k],
    "softplus": lambda lib, a, b, k: lib.nn.functional.softplus(
        a, **{"threshold": 50} if lib is not ndl else {}
    ),
    "max pair": lambda lib, a, b, k: a.max(dim=axis(a, k))[0],
    "argmax": lambda lib, a, b, k: a * a.argmax(dim=axis(a, k), keepdim=True),
    "softmax": lambda lib, a, b, k: a.softmax(dim=axis(a, k)),
    "log_softmax": lambda lib, a, b, k: a.log_softmax(dim=axis(a, k)),
    "clip": lambda lib, a, b, k: a.clip(-0.75, 1.25),
    "where": lambda lib, a, b, k: lib.where(a > 0.25, a, b),
    "matmul": lambda lib, a, b, k: lib.matmul(*same_dtype(a, b)),
    "gram": lambda lib, a, b, k: a @ a.transpose(-1, -2),
    "reshape": lambda lib, a, b, k: a.reshape(tuple(a.shape)[::-1]),
    "broadcast_to": lambda lib, a, b, k: a.broadcast_to((2, *a.shape)),
    "transpose": lambda lib, a, b, k: a.transpose(0, axis(a, k)),
    "permute": lambda lib, a, b, k: a.permute((*range(1, a.ndim), 0)),
    "unsqueeze": lambda lib, a, b, k: a.unsqueeze(k % (a.ndim + 1)),
    "cat": lambda lib, a, b, k: lib.cat([a, b, a], dim=axis(a, k)),
    "stack": lambda lib, a, b, k: lib.stack([a, b], dim=k % (a.ndim + 1)),
    "split": lambda lib, a, b, k: a.split(2, dim=axis(a, k))[-1],
    "flip": lambda lib, a, b, k: a.flip((axis(a, k),)),
    "pad": pad,
    "slice": lambda lib, a, b, k: a[..., k % 2 :: 2],
    "gather": lambda lib, a, b, k: a[[0, -1, 0]],
    "cast": lambda lib, a, b, k: a.double(),
    "conv2d": conv2d,
    "max_pool2d": lambda lib, a, b, k: lib.nn.functional.max_pool2d(image(a), 2, 1 + k % 2),
    "avg_pool2d": lambda lib, a, b, k: lib.nn.functional.avg_pool2d(image(a), 2, 1, k % 2),
    "cross_entropy": cross_entropy,
}


class Program(NamedTuple):
    inputs: list
    steps: list

    def values(self, lib, inputs):
        values = list(inputs)
        for name, i, j, k in self.steps:
            values.append(STEPS[name](lib, values[i], values[j], k))
        return values


@st.composite
def programs(draw):
    """Steps that needle refuses, or whose results are large, are left out."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    dtype = draw(st.sampled_from(["float32", "float64", "float64", "mixed"]))
    sizes = draw(st.lists(st.sampled_from([1, 2, 3, 3, 5, 17, 0]), min_size=2, max_size=2))
    special, inputs = draw(st.sampled_from([0, 0, 5, 8])), []
    for i in range(draw(st.integers(1, 3))):
        shape = draw(st.lists(st.sampled_from([*sizes, *sizes, 1]), max_size=3))
        array = rng.uniform(-2, 2, [2 * n for n in shape])
        if special:
            array = np.where(
                rng.random(array.shape) < 0.3, rng.choice(SPECIAL[:special], array.shape), array
            )
        array = np.array(
            array, "fd"[i % 2] if dtype == "mixed" else dtype, order=draw(st.sampled_from("CF"))
        )
        step = draw(st.sampled_from([1, 2, -2]))
        array = array[(*(slice(n) if step == 1 else slice(None, None, step) for n in shape), ...)]
        inputs.append(array.copy() if draw(st.booleans()) else array)

    values, steps = [ndl.tensor(a) for a in inputs], []
    for _ in range(draw(st.integers(1, 6))):
        name, k = rng.choice(list(STEPS)).item(), draw(st.integers(0, 5))
        i, j = (len(values) - 1 - draw(st.integers(0, len(values) - 1)) for _ in range(2))
        try:
            result = STEPS[name](ndl, values[i], values[j], k)
        except (ValueError, IndexError, ZeroDivisionError):
            continue
        if result.numel() <= 2000:
            values.append(result)
            steps.append((name, i, j, k))
    return Program(inputs, steps)
