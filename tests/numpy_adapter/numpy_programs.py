"""Writes functions of numpy arrays at random, as source code, in numpy's own methods."""

import random

import numpy as np

# {a} is an array with two axes, and so is the whole.
MATRICES = [
    "{a} * {s}", "{a} + {a}.mean()", "{a} / ({a}.std() + 1)", "{a} - {a}.max(1)[:, None]",
    "{a} - {a}.min(axis=0, keepdims=True)", "{a}.var(0) + {a}", "{a}.std(1, ddof=1)[:, None] * {a}",
    "{a}.transpose()", "{a}.transpose(0, 1)", "{a}.transpose((1, 0))", "{a}.swapaxes(0, 1)",
    "{a}.repeat(2, 0)[1:4]", "{a}.repeat(2)[3:12].reshape(3, 3)", "{a}.flatten('F').reshape(3, 3)",
    "{a}.ravel().reshape(3, -1)", "{a}.cumsum().reshape((3, 3))", "{a}.cumsum(-1)", "{a}.copy()",
    "{a}.astype('f4')", "{a}.astype(float)", "{a}.clip(1, 2.5)", "{a}.clip(max={s})", "{a} @ {a}",
    "{a}.dot({a}.T)", "{a} ** 2", "{a} / 3", "{a} * ({a} > {s})", "np.exp(-abs({a} / 9))",
    "np.maximum({a}, {s})", "{a} + [0.1, 0.2, 0.3]", "{a} * np.arange(3)", "{a}[::-1]", "{a}.T",
    "{a}[[2, 0, 0]]", "{a}[{a}[:, 0].argsort(kind='stable')]", "{a}[None].squeeze(0)", "-{a}",
    "{a} * (({a} > 1) & ~({a} > 3))", "{a}.sum((), keepdims=True) * 1.0", "{a} * {a}.any(0)",
    "{a}.clip([1, 2, 0.5], np.float32(3))", "{a}.dot([0.5, 1, 2]) + {a}",
]  # fmt: skip
SCALARS = [
    "2", "0.5", "np.float64(1.5)", "np.float32(0.25)", "{a}.mean()", "{a}[0, 1]", "{a}.var()",
    "{a}.size", "{a}.max()", "{a}[0].prod() / 9", "isinstance({a}, np.ndarray)",
    "np.isscalar({a}.sum())", "len({a}.flatten())", "sum({a}[1]) / 2",
]  # fmt: skip
STATEMENTS = [
    *["{v} = {a}"] * 6, "{v} = ({a}).astype('f4'); {v} /= 4", "{v} = ({a}) * 1.0; {v}.sort()",
    "{v} = ({a}).copy(); {v}[0, 0], {v}[1, 1] = {v}[1, 1], {v}[0, 0]",
    "{v} = ({a}) * 1.0; flat = {v}.flatten(); flat[0] = 9", "{v} = ({a}) * 1.0; {v}[1] *= 2",
    "total = kept = {s}; total += 1; {v} = {a} * kept + total",
]  # fmt: skip
DTYPES = ["float64", "float32", "int64", "int32"]


def source(seed):
    rng = random.Random(seed)

    def fill(text, depth):
        text = text.replace("{v}", rng.choice("pq"))
        while "{a}" in text:
            inner = fill(rng.choice(MATRICES), depth - 1) if rng.random() < depth / 3 else None
            text = text.replace("{a}", f"({inner})" if inner else rng.choice("pq"), 1)
        while "{s}" in text:
            text = text.replace("{s}", fill(rng.choice(SCALARS), 0), 1)
        return text

    body = [fill(rng.choice(STATEMENTS), 2) for _ in range(rng.randint(1, 3))]
    return "\n    ".join(["def f(p, q):", *body, "return p, q"])


def function(seed):
    exec(source(seed), scope := {"np": np, "__name__": "program"})
    return scope["f"]
