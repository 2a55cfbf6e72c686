"""Writes training steps at random, as source code, with changes to make between their calls."""

import collections
import dataclasses
import math
import random
from types import SimpleNamespace

import numpy as np

NUMBERS = [
    "0.5", "K", "s.k", "s.inner.k", "d['k']", "d.get('new', 1.5)", "items[0]", "items[-1]",
    "len(items)", "sum(items)", "queue[0]", "float(a[1])", "float(a.sum())", "math.cos(s.k)",
    "max(d.values())", "getattr(s, 'new', 2)", "helper()", "sum(x.k for x in objects)", "s.n % 3",
]  # fmt: skip
CONDITIONS = ["s.flag", "'on' in names", "len(items) > 2", "a[0] > 1", "s.n % 2", "s.n > 3"]
UNREPEATABLE = [
    "s.n += 1", "items.append(0.25)", "a[2] += 0.5", "d['k'] = -d['k']", "s.flag = not s.flag",
    "p = p * (rng.random() < 0.8)", "p = p * float(generator.random() < 0.8)",
    "p = p * (next(numbers) > 4)", "p = p if h.sum() > 0 else -p", "s.kept = p.detach()",
]  # fmt: skip
STATEMENTS = [
    "{v} = {t} * {t}", "{v} = ({t} + {t} * {n}).tanh()", "{v} = {t}.sin() * {n}",
    "{v} = {t} - {t}[mask].sum()", "{v} = {t} * lib.tensor(a)", "{v} = {t} * 1 if {c} else -{t}",
    "{v} = {t}.detach() + {t}", "{v} = {v}", "{v} = {v}[:]", "{v} = {v}.detach()",
    "{v} += {t}", "{v} *= {n}", "{v}.mul_({t})", "{v}[{i}] = {t}[{i}] * 2",
    "{v}[1:] += {t}[:2] * 1", "{v}[[2, 0]] = {t}[:2] * 1", "{v}[:2].add_({t}[0] * 1)",
    "h.mul_(0.5).add_({t}.detach() * 1)", "h[{i}] = {n}", "h.data = {t}.data * 0.5",
    "s.flag = False", "d['k'] = 2.0",
]  # fmt: skip
CHANGES = [
    "K += 1", "s.k += 0.5", "s.inner = SimpleNamespace(k=3.0)", "s.inner.k -= 1", "d['k'] *= 2",
    "d['new'] = 0.25", "items.append(2.0)", "items[0] += 1", "queue.appendleft(2.0)", "a[:] += 1",
    "a = a * 2", "s.new = 3", "helper.k = 0.5", "helper = lambda: 3", "objects[1].k += 1",
    "objects.pop(0); objects.append(s)", "s.flag = not s.flag", "names ^= {{'on'}}", "s.n += 1",
    "mask[{i}] ^= True", "h.data += 1", "h = h + 1", "w{i}.data *= 0.5",
    "w{i}.data = w{i}.data + 1",
    "w{i}.requires_grad_(not w{i}.requires_grad)", "first.param_groups[0]['lr'] *= 0.5",
    "second.param_groups[0]['weight_decay'] = 0.1", "first.zero_grad()",
    "second.zero_grad(set_to_none=False)", "(w{i} * w0 * w2).sum().backward()",
]  # fmt: skip
ARGUMENTS = ["new(), new()"] * 12 + ["*[new()] * 2", "h, new()", "new(), w1", "new(), w2 * 2"]
UPDATES = [
    ["first.step()"],
    ["first.step()", "second.step()"],
    ["clip([w0, w1, w2], 0.5)", "second.step()", "first.step()"],
    ["if s.flag: first.step()", "second.step()"],
    [],
]
SECOND_RESULTS = ["p", "p * 2", "p.detach()", "p.detach()", "p * q + w0 * w2", "p * q * w0 * w2"]
ZERO = ["first.zero_grad()", "second.zero_grad()"]


# Each program also uses a class that is made as it runs, and that may claim any module's name.
CLASS_READS = [
    "made.k", "made.gain", "made.scaled()", "Made().k", "getattr(made, 'new', 2)", "Made.gain",
    "(1 if made else 2)", "[made][0].gain",
]  # fmt: skip
CLASS_CHANGES = [
    "made = Made(made.k + 1)", "Made.gain += 1", "Made.new = 0.5", "Made.scaled = lambda self: 3",
    "Made.__bool__ = lambda self: False", "Made.__getattr__ = lambda self, name: 4",
    "if Made.__dictoffset__: made.gain = 0.5",
]  # fmt: skip
CLASS = """
class Made:
    def __init__(self, k=1.5):
        self.k = k
"""
MODULE_NAMES = ["builtins", "types", "abc", "numpy", "needle.ops", "needle.nn", "program"]


def _by_exec(module):
    exec(CLASS, scope := {"__name__": module})
    return scope["Made"]


CLASS_MAKERS = {
    "exec": _by_exec,
    "type": lambda _: type("Made", (), {"__init__": lambda self, k=1.5: setattr(self, "k", k)}),
    "dataclass": lambda _: dataclasses.make_dataclass("Made", [("k", float, 1.5)]),
    "slots": lambda _: dataclasses.make_dataclass("Made", [("k", float, 1.5)], slots=True),
    "namedtuple": lambda _: collections.namedtuple("Made", "k", defaults=[1.5]),
}


class Program:
    """`zeroes` says whether it calls `zero_grad()` wherever PyTorch needs that."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        body = ["x.mul_(0.5)"] * (rng.random() < 0.1) + ["p, q = x * w0, z + w1 * w2"]
        body += [self._fill(rng.choice(STATEMENTS)) for _ in range(rng.randint(1, 5))]
        if rng.random() < 0.2:
            body.insert(rng.randint(2, len(body)), rng.choice(UNREPEATABLE))
        body.append("loss = (p * q + w0 * w2).tanh().sum() * gain")

        self.zeroes, self.trains_inside = rng.random() < 0.6, rng.random() < 0.7
        training = ["loss.backward()", *rng.choice(UPDATES), *ZERO * self.zeroes]
        body += training * self.trains_inside
        body.append(f"return loss, {rng.choice(SECOND_RESULTS)}")
        self.calls = []
        for _ in range(10):
            lines = [self._fill(rng.choice(CHANGES))] if rng.random() < 0.2 else []
            lines.append(f"loss, p = step({rng.choice(ARGUMENTS)})")
            self.calls.append("\n".join(lines + training * (not self.trains_inside)))

        self.maker, self.module = rng.choice(list(CLASS_MAKERS)), rng.choice(MODULE_NAMES)
        gain = " + ".join(rng.sample(CLASS_READS, 3))
        self.step = "\n    ".join(["def step(x, z):", f"gain = ({gain}) / 6", *body])
        call = "\n".join(["loss, p = step(new(), new())", *training * (not self.trains_inside)])
        self.calls += [call, call, "\n".join([*rng.sample(CLASS_CHANGES, 2), call])]

    def _fill(self, template):
        choices = {
            "{v}": ["p", "q"],
            "{t}": ["p", "q", "p", "q", "x", "z", "h", "w0", "w1", "w2"],
            "{n}": [f"({number})" for number in NUMBERS],
            "{c}": CONDITIONS,
            "{i}": ["0", "1", "2"],
        }
        for field, options in choices.items():
            while field in template:
                template = template.replace(field, self.rng.choice(options), 1)
        return template.replace("{{", "{").replace("}}", "}")

    def __str__(self):
        return "\n".join([f"# Made: {self.maker} in {self.module}", self.step, *self.calls])

    def start(self, lib, clip, wrap=lambda f: f):
        """The program's globals, with `step` defined."""
        values = np.random.default_rng(0)

        def new():
            return lib.tensor(values.standard_normal(3))

        def helper():
            return helper.k

        helper.k = 1.5
        kind = CLASS_MAKERS[self.maker](self.module)
        kind.__module__, kind.gain, kind.scaled = self.module, 2.0, lambda self: self.k * self.gain
        w0, w1, w2 = (new().requires_grad_() for _ in range(3))
        world = dict(
            __name__="program", lib=lib, clip=clip, math=math, SimpleNamespace=SimpleNamespace,
            new=new, helper=helper, w0=w0, w1=w1, w2=w2, h=new(), K=2.0, d={"k": 1.0},
            s=SimpleNamespace(n=0, k=1.0, flag=True, inner=SimpleNamespace(k=2.0)),
            items=[1.0, 0.5], queue=collections.deque([1.0]), names=set(), a=np.ones(3),
            mask=np.array([True, False, True]), objects=[SimpleNamespace(k=0.5) for _ in range(2)],
            rng=random.Random(0), generator=np.random.default_rng(0), numbers=iter(range(99)),
            Made=kind, made=kind(),
            first=lib.optim.SGD([w0, w1], 0.125, momentum=0.5),
            second=lib.optim.SGD([w1, w2], 0.25),
        )  # fmt: skip
        exec(self.step, world)
        world["step"] = wrap(world["step"])
        return world
