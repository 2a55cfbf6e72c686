"""A name that needle shares with PyTorch means the same, or raises."""

import asyncio
import inspect

import numpy as np
import pytest

import needle as ndl
from needle import data, nn, optim
from tests.helpers import close, leaf

# Arguments that have PyTorch's place and meaning, under another name.
SYNONYMS = {
    "input": {"a", "x", "logits", "prediction", "indices"},
    "target": {"labels"},
    "dim": {"axes"},
    "normalized_shape": {"dim"},
    "fn": {"function"},
    "tensor": {"value"},
    "state_dict": {"state", "saved"},
    "batch": {"items"},
    "param_group": {"entries"},
    "sequential": {"modules"},
    "strict": {"layout"},  # neither takes the other's values, as is tested below
}


def positional(function):
    """None where there is nothing to compare, as for the functions that PyTorch has in C++."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return None
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return None
    return [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def shared(torch):
    spaces = [
        (nn, torch.nn),
        (nn.functional, torch.nn.functional),
        (optim, torch.optim),
        (optim, torch.optim.lr_scheduler),
        (data, torch.utils.data),
    ]
    for our_space, their_space in spaces:
        for name in set(our_space.__all__) & set(dir(their_space)):
            ours, theirs = getattr(our_space, name), getattr(their_space, name)
            if callable(ours):
                yield name, ours, theirs
            if isinstance(ours, type) and not issubclass(ours, ndl.Tensor):
                for method in set(dir(ours)) & set(dir(theirs)):
                    if method[0] != "_" and inspect.isfunction(getattr(ours, method)):
                        yield f"{name}.{method}", getattr(ours, method), getattr(theirs, method)


def test_arguments_have_pytorchs_places_and_defaults(torch):
    misplaced, other_defaults, compared = set(), set(), set()
    for name, ours, theirs in shared(torch):
        mine, others = positional(ours), positional(theirs)
        if mine is None or others is None:
            continue
        compared.add(name)
        for a, b in zip(mine, others, strict=False):
            if a.name != b.name and a.name not in SYNONYMS.get(b.name, ()):
                misplaced.add(f"{name}: {a.name}")
        defaults = {p.name: p.default for p in inspect.signature(theirs).parameters.values()}
        for p in inspect.signature(ours).parameters.values():
            default = defaults.get(p.name, p.empty)
            if p.empty not in (p.default, default) and (p.default or None) != (default or None):
                other_defaults.add(f"{name}: {p.name}")
    assert {"SGD", "DataLoader", "MSELoss", "StepLR", "dropout", "Linear.train"} <= compared
    assert misplaced == {"CrossEntropyLoss: reduction"}  # where PyTorch refuses a string
    assert other_defaults == {
        "TransformerEncoderLayer: activation",  # each library's own relu
        # A label of -100 raises, so that a plain loss need not look for one.
        *(
            f"{x}: ignore_index"
            for x in ("CrossEntropyLoss", "cross_entropy", "NLLLoss", "nll_loss")
        ),
    }


@pytest.mark.parametrize(
    "call",
    [
        lambda: optim.SGD([leaf(1)], 0.1, 0.9, 0.5),
        lambda: data.DataLoader([1, 2], 1, False, True),
        lambda: nn.MSELoss("sum"),
        lambda: nn.L1Loss("sum"),
        lambda: nn.CrossEntropyLoss(ndl.ones(3)),
        lambda: nn.BCEWithLogitsLoss(ndl.ones(3)),
        lambda: nn.BatchNorm1d(3, momentum=None),
        lambda: nn.ReLU().load_state_dict({}, False),
        lambda: nn.ReLU().train("eval"),
        lambda: nn.functional.avg_pool2d(ndl.ones(1, 1, 3, 3), 2, 2, 0, True),
        lambda: ndl.softplus(ndl.ones(2), 2),
        lambda: nn.functional.max_pool1d(ndl.ones(1, 3), 2, 2, 0, 1, True),
        lambda: ndl.init.xavier_uniform(ndl.ones(1, 1), 2),
        lambda: ndl.init.kaiming_normal(ndl.ones(1, 1), 2),
    ],
)
def test_an_argument_that_would_lose_pytorchs_meaning_is_refused(call):
    with pytest.raises((TypeError, ValueError)):
        call()


@pytest.mark.parametrize(
    ("thing", "name", "default", "other"),
    [
        (nn.Dropout(), "inplace", False, True),
        (nn.Conv2d(1, 1, 1), "padding_mode", "zeros", "circular"),
        (nn.MaxPool2d(2), "ceil_mode", False, True),
        (nn.AvgPool2d(2), "count_include_pad", True, False),
        (nn.Embedding(2, 2), "max_norm", None, 1.0),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(thing, name, default, other):
    assert not hasattr(thing, name)
    setattr(thing, name, default)
    with pytest.raises(TypeError, match=f"only {name}="):
        setattr(thing, name, other)
    assert getattr(thing, name) == default


def test_a_subclass_may_bring_a_setting_that_needle_lacks():
    class Overwriting(nn.Dropout):
        def __init__(self):
            super().__init__(1.0)
            self.inplace = True

        def forward(self, x):
            return x.copy_(super().forward(x)) if self.inplace else super().forward(x)

    Overwriting()(x := ndl.ones(2))
    close(x, [0, 0])


def test_batch_norm_can_hold_its_statistics_still(torch):
    x, results = np.random.randn(4, 3).astype("float32"), []
    for library in ndl, torch:
        layer = library.nn.BatchNorm1d(3)
        layer(library.tensor(x))
        layer.track_running_stats = False
        outputs = [layer.train(mode)(library.tensor(x + 5)) for mode in (True, False)]
        results.append([y.detach().numpy() for y in (*outputs, layer.running_var)])
    for ours, theirs in zip(*results, strict=True):
        close(ours, theirs, 1e-5)


def test_a_sequential_refuses_a_layer_that_it_would_not_run():
    model = nn.Sequential().append(nn.Tanh())
    with pytest.raises(TypeError, match="append"):
        model.head = nn.ReLU()
    assert len(model) == 1


def tracking():
    return (leaf(1) * 2).requires_grad


def test_no_grad_holds_inside_a_generator_and_not_between_its_steps():
    seen = []

    @ndl.no_grad()
    def generator():
        try:
            seen.append((yield tracking()))
            yield tracking()
        except KeyError:
            yield tracking()
        finally:
            seen.append(tracking())
        return "end"

    assert inspect.isgeneratorfunction(generator) and generator.__name__ == "generator"
    steps = generator()
    assert (next(steps), tracking()) == (False, True)
    assert (steps.send("sent"), steps.throw(KeyError()), tracking()) == (False, False, True)
    with pytest.raises(StopIteration, match="end"):
        next(steps)
    steps = generator()
    next(steps)
    steps.close()
    assert seen == ["sent", False, False] and tracking()


def test_a_generator_keeps_its_own_blocks_across_a_yield():
    @ndl.no_grad()
    def generator():
        with ndl.enable_grad():
            yield tracking()
            yield tracking()
        yield tracking()

    steps = generator()
    with ndl.no_grad():
        assert (next(steps), tracking()) == (True, False)
    assert [(inside, tracking()) for inside in steps] == [(True, True), (False, True)]


def test_no_grad_holds_in_async_functions_and_not_in_other_tasks():
    async def look():
        before = tracking()
        await asyncio.sleep(0)
        return before, tracking()

    @ndl.no_grad()
    async def stream():
        try:
            yield await look()
            yield await look()
        finally:
            closed.append(await look())

    async def main():
        assert await asyncio.gather(ndl.no_grad()(look)(), look()) == [(False, False), (True, True)]
        assert [(*x, tracking()) async for x in stream()] == [(False, False, True)] * 2
        items = stream()
        await anext(items)
        await items.aclose()

    closed = []
    asyncio.run(main())
    assert closed == [(False, False)] * 2
