"""needle.torch's optimizers and schedules beside PyTorch's, and each with the other's state."""

import copy

import pytest

import needle as ndl
import needle.torch
from needle.utils import trees
from tests.helpers import ROOT, close, identical
from tests.optim.test_optimizers import (
    CYCLE,
    PLATEAU,
    RULES,
    SCHEDULES,
    SEQUENCES,
    WITH_MOMENTUM,
    Run,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step", "ignore:Converting a tensor")

QUASI_NEWTON = [
    ("LBFGS", {"lr": 0.2, "max_iter": 1}),
    ("LBFGS", {"max_iter": 3, "history_size": 4, "line_search_fn": "strong_wolfe"}),
]
FLOORS = "ReduceLROnPlateau", {"patience": 0, "mode": "max", "min_lr": [0.01, 0.001]}
RUNS = [
    *[(rule, SCHEDULES[0]) for rule in (*RULES, *WITH_MOMENTUM, *QUASI_NEWTON)],
    *[(WITH_MOMENTUM[0], schedule) for schedule in (*SCHEDULES, *SEQUENCES, PLATEAU, FLOORS)],
    (("Adam", {"foreach": True}), ("OneCycleLR", CYCLE)),
    (("Adam", {"fused": True}), SCHEDULES[0]),
]


def checkpoint(run):
    state = [p.detach() for p in run.params], run.optimizer.state_dict(), run.schedule.state_dict()
    return copy.deepcopy(state)


def resume(run, saved):
    """From either library's checkpoint."""
    weights, state, position = trees.map_leaves(
        lambda x: run.lib.tensor(x.numpy()) if hasattr(x, "numpy") else x, saved
    )
    for p, weight in zip(run.params, weights, strict=True):
        p.data = weight
    run.optimizer.load_state_dict(state)
    run.schedule.load_state_dict(position)
    return run


def outline(x):
    """The keys and the containers, without the values."""
    if isinstance(x, dict):
        return type(x), {key: outline(x[key]) for key in x if key not in ("al", "t")}
    if isinstance(x, list | tuple):
        return type(x), list(map(outline, x))
    return tuple(x.shape) if hasattr(x, "shape") else None


@pytest.mark.parametrize("steps", [0, 1, 5])
@pytest.mark.parametrize(("rule", "schedule"), RUNS, ids=lambda pair: pair[0])
def test_each_library_resumes_from_the_others_state(rule, schedule, steps, torch):
    ours, theirs = (Run(lib, rule, schedule) for lib in (needle.torch, torch))
    close(ours.train(steps), theirs.train(steps), 1e-9)
    our_state, their_state = checkpoint(ours), checkpoint(theirs)
    assert outline(our_state) == outline(their_state)
    expected = theirs.train(6)
    for lib, state in (needle.torch, their_state), (torch, our_state), (needle.torch, our_state):
        run = Run(lib, rule, schedule)
        run.train(2)
        close(resume(run, state).train(6), expected, 1e-9)


RELEASED = [
    (("SGD", {"momentum": 0.5}), SCHEDULES[3]),
    (("Adam", {"weight_decay": 0.1}), SCHEDULES[9]),
    (("AdamW", {"weight_decay": 0.1}), SCHEDULES[1]),
    (("RMSprop", {"centered": True}), PLATEAU),
    (("Adadelta", {}), SCHEDULES[5]),
    (QUASI_NEWTON[0], SCHEDULES[0]),
]


@pytest.mark.parametrize("lib", [ndl, needle.torch], ids=lambda lib: lib.__name__)
@pytest.mark.parametrize("case", range(len(RELEASED)))
def test_the_state_that_a_release_wrote_resumes(case, lib):
    """The file has `checkpoint(run)` after three steps, from the release 2afc31e."""
    saved = ndl.load(ROOT / "tests/fixtures/optimizers.safetensors")[lib.__name__][case]
    run = Run(lib, *RELEASED[case])
    run.train(3)
    close(resume(Run(lib, *RELEASED[case]), saved).train(6), run.train(6), 1e-9)


def test_the_state_that_an_early_pytorch_wrote_resumes():
    torch = needle.torch
    x, y = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([x, y], maximize=True)
    group = dict(lr=1, momentum=0.5, dampening=0.5, weight_decay=0, nesterov=False, params=[97, 13])
    state = {13: {"momentum_buffer": torch.ones(1) * 3}, 97: {"momentum_buffer": None}}
    optimizer.load_state_dict({"state": state, "param_groups": [group]})
    optimizer.step((x + y).backward)
    assert (x.item(), y.item()) == (0, -1)


def test_a_programs_own_keys_and_state_are_kept(torch):
    def run(lib):
        def make(**own):
            params = [lib.ones(1, requires_grad=True) for _ in range(2)]
            optimizer = lib.optim.AdamW([{"params": params[:1], **own}])
            optimizer.add_param_group({"params": params[1], "lr": 0.5, **own})
            return optimizer

        first, second = make(lr_scale=0.25, layers=["stem"]), make()
        first.state["calls"] = 7
        second.load_state_dict(first.state_dict())
        return second.state_dict()

    assert run(needle.torch) == run(torch)


def test_schedules_of_a_programs_own_take_over_as_in_pytorch(torch):
    def rates(lib):
        schedules = lib.optim.lr_scheduler

        class Halving(schedules.LRScheduler):
            def get_lr(self):
                return [group["lr"] / 2 for group in self.optimizer.param_groups]

        optimizer = lib.optim.SGD([lib.ones(1, requires_grad=True)], 1)
        parts = [Halving(optimizer), schedules.LinearLR(optimizer), Halving(optimizer)]
        sequence = schedules.SequentialLR(optimizer, parts, [2, 4])
        seen = [(sequence.step(), sequence.get_last_lr())[1] for _ in range(6)]
        return [*seen, schedules.CosineAnnealingWarmRestarts(optimizer, 2, 2, 0, 16).get_last_lr()]

    close(rates(needle.torch), rates(torch), 1e-12)


@pytest.mark.parametrize("rule", [RULES[i] for i in (8, 10, 12)], ids=lambda rule: rule[0])
def test_compile_replays_a_step(rule, replaying):
    eager = Run(needle.torch, rule, SEQUENCES[0])
    compiled = Run(needle.torch, rule, SEQUENCES[0], wrap=needle.torch.compile)
    identical(compiled.train(9), eager.train(9))
    assert compiled.step.counts["replayed"] >= 5
