"""Optimizers and schedules: beside PyTorch, resumed from a file, and replayed."""

import numpy as np
import pytest

import needle as ndl
import needle.torch
from needle import optim
from tests.helpers import REPLAYING, close, identical, leaf

RULES = [
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "eps": 0.01, "weight_decay": 0.1}),
    ("RMSprop", {"momentum": 0.7, "eps": 0}),
    ("RMSprop", {"centered": True, "alpha": 0.9}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "weight_decay": 0.1, "maximize": True}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.6, "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.2, "lr_decay": 0.3, "initial_accumulator_value": 0.5, "eps": 0}),
    ("Adagrad", {"weight_decay": 0.1, "maximize": True}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"maximize": True, "dampening": 0.3}),
    ("Adam", {"lr": 0.1, "betas": (0.9, 0.5), "amsgrad": True, "weight_decay": 0.1}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {"betas": (0.9, 0.5), "amsgrad": True, "maximize": True}),
]
CYCLE = {"max_lr": 0.1, "total_steps": 20}
SCHEDULES = [
    ("StepLR", {"step_size": 3, "gamma": 0.5}),
    ("CosineAnnealingLR", {"T_max": 30, "eta_min": 0.001}),
    ("ExponentialLR", {"gamma": 0.9}),
    ("MultiStepLR", {"milestones": [0, 7, 3, 7]}),
    ("MultiStepLR", {"milestones": range(2, 20, 4), "gamma": 0.5}),
    ("LambdaLR", {"lr_lambda": lambda epoch: min(1, epoch / 5)}),
    ("LambdaLR", {"lr_lambda": [lambda epoch: 0.9**epoch, lambda epoch: 1 / (epoch + 2)]}),
    ("OneCycleLR", CYCLE),
    ("OneCycleLR", {"max_lr": [0.1, 0.02], "epochs": 3, "steps_per_epoch": 7, "pct_start": 0.0}),
    ("OneCycleLR", CYCLE | {"three_phase": True, "div_factor": 5, "final_div_factor": 10}),
    ("OneCycleLR", CYCLE | {"total_steps": 21, "anneal_strategy": "linear", "pct_start": 0.45}),
    ("OneCycleLR", CYCLE | {"base_momentum": [0.5, 0.6], "max_momentum": 0.8}),
    ("OneCycleLR", CYCLE | {"cycle_momentum": False}),
    ("LinearLR", {}),
    ("LinearLR", {"start_factor": 0.9, "end_factor": 0.1, "total_iters": 12}),
    ("CosineAnnealingWarmRestarts", {"T_0": 3, "eta_min": 0.001}),
    ("CosineAnnealingWarmRestarts", {"T_0": 4, "T_mult": 2}),
]
WARM_UP = "LinearLR", {"start_factor": 0.1, "total_iters": 3}
SEQUENCES = [
    ("SequentialLR", {"schedulers": [WARM_UP, SCHEDULES[1]], "milestones": [3]}),
    ("SequentialLR", {"schedulers": [WARM_UP, SCHEDULES[2]], "milestones": [0]}),
    ("SequentialLR", {"schedulers": [SCHEDULES[1], WARM_UP, SCHEDULES[-1]], "milestones": [2, 7]}),
    ("SequentialLR", {"schedulers": [SCHEDULES[i] for i in (2, 0, 3, 6)], "milestones": [2, 7, 9]}),
    ("SequentialLR", {"schedulers": [WARM_UP, SCHEDULES[7]], "milestones": [7]}),
]
WITH_MOMENTUM = [
    ("SGD", {"lr": 0.05, "momentum": 0.5, "nesterov": True}),
    ("AdamW", {"lr": 0.05}),
    ("RMSprop", {"momentum": 0.5}),
]
QUASI_NEWTON = [
    {"lr": 0.1, "max_iter": 7},  # by 60 such moves, PyTorch itself turns one bit into 1e-7
    {"lr": 0.3, "max_iter": 1},
    {"lr": 0.2, "max_iter": 6, "max_eval": 3, "history_size": 2},
    {"lr": 0.2, "tolerance_grad": 0.3},
    {"lr": 0.2, "tolerance_change": 0.01},
    *[
        {"line_search_fn": "strong_wolfe", "max_iter": 8} | options
        for options in (
            {},
            {"max_iter": 1},
            {"lr": 1e-3, "max_eval": 30},
            {"lr": 1e-4, "max_eval": 3},
            {"lr": 100, "max_eval": 40, "history_size": 3},
            {"lr": 100, "max_eval": 40, "tolerance_change": 0.01},
        )
    ],
]


class Run:
    """A small curve fit, the same in either library."""

    def __init__(self, lib, rule, schedule=None, dtype="float64", seed=0, wrap=lambda f: f):
        random = np.random.default_rng(seed)
        w, v, x, y = (random.normal(size=s).astype(dtype) for s in [(3, 4), (4,), (16, 3), (16,)])
        self.params = w, v = [lib.tensor(a, requires_grad=True) for a in (w, v)]
        x, y, (name, options) = lib.tensor(x), lib.tensor(y), rule
        groups = [w, v] if name == "LBFGS" else [{"params": [w]}, {"params": [v], "lr": 0.02}]
        self.lib, self.optimizer = lib, getattr(lib.optim, name)(groups, **options)
        self.schedule = schedule and self.scheduled(*schedule)
        optimizer = self.optimizer

        def closure():
            optimizer.zero_grad()
            loss = (((x @ w).tanh() @ v - y) ** 2).mean() + 0.01 * (w * w).sum()
            loss.backward()
            return loss

        self.closure, self.step = closure, wrap(lambda: optimizer.step(closure))

    def scheduled(self, name, options, **more):
        if name == "SequentialLR":
            options = options | {"schedulers": [self.scheduled(*x) for x in options["schedulers"]]}
        return getattr(self.lib.optim.lr_scheduler, name)(self.optimizer, **options, **more)

    def train(self, steps):
        """The losses, the rates and at last the weights, in one array."""
        seen = []
        for _ in range(steps):
            seen.append(self.step().item())
            if type(self.schedule).__name__ == "ReduceLROnPlateau":
                self.schedule.step(seen[-1])
            elif self.schedule:
                self.schedule.step()
            seen += [group["lr"] for group in self.optimizer.param_groups]
        return np.concatenate([seen, *(p.detach().numpy().ravel() for p in self.params)])


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_a_rule_follows_pytorch(rule, backend, torch):
    close(Run(ndl, rule).train(20), Run(torch, rule).train(20), 1e-9)


@pytest.mark.parametrize("rule", WITH_MOMENTUM, ids=lambda rule: rule[0])
@pytest.mark.parametrize("schedule", SCHEDULES + SEQUENCES, ids=lambda schedule: schedule[0])
def test_a_schedule_follows_pytorch(schedule, rule, torch):
    close(Run(ndl, rule, schedule).train(20), Run(torch, rule, schedule).train(20), 1e-9)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: schedule[0])
@pytest.mark.parametrize("last_epoch", [-1, 5])
def test_a_second_schedule_takes_over_as_in_pytorch(schedule, last_epoch, torch):
    results = []
    for lib in ndl, torch:
        run = Run(lib, WITH_MOMENTUM[0], schedule)
        run.train(6)
        run.schedule = run.scheduled(*schedule, last_epoch=last_epoch)
        results.append(run.train(10))
    close(*results, 1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"patience": 0, "factor": 0.5, "cooldown": 2},
        {"patience": 1, "mode": "max", "threshold": 0.3, "min_lr": [1e-3, 0.05]},
        {"patience": 2, "threshold_mode": "abs", "threshold": 0.2, "eps": 1e-3},
        {"patience": 1, "threshold_mode": "abs", "threshold": 0.2, "mode": "max", "min_lr": 1e-4},
        {"patience": 1, "threshold": 0.3, "factor": 0.9},
    ],
    ids=str,
)
def test_a_plateau_is_judged_as_in_pytorch(options, torch):
    ours, theirs = (
        Run(lib, ("SGD", {"lr": 0.1}), ("ReduceLROnPlateau", options)).schedule
        for lib in (ndl, torch)
    )
    for metric in [*np.exp(np.random.randn(40).cumsum() / 4), np.nan, *np.zeros(12)]:
        ours.step(leaf(metric, dtype="float64") * 1)
        theirs.step(metric)
        assert (ours.get_last_lr(), ours.best) == (theirs.get_last_lr(), theirs.best)
    assert ours.get_last_lr()[0] < 0.1


@pytest.mark.parametrize(
    ("mode", "metric", "improves"),
    [("min", -0.95, False), ("min", -1.05, False), ("min", -1.2, True),
     ("max", -1.05, False), ("max", -0.95, False), ("max", -0.8, True)],
)  # fmt: skip
def test_a_negative_metric_must_improve_by_the_relative_threshold(mode, metric, improves):
    schedule = optim.ReduceLROnPlateau(optim.SGD([leaf(1)], 1), mode, patience=0, threshold=0.1)
    schedule.step(-1)
    schedule.step(metric)
    assert (schedule.best, schedule.get_last_lr()) == ((metric, [1]) if improves else (-1, [0.1]))


@pytest.mark.parametrize("options", QUASI_NEWTON, ids=str)
def test_lbfgs_follows_pytorch(options, backend, torch):
    for seed in range(4 if backend == "cpu" else 1):
        ours, theirs = (Run(lib, ("LBFGS", options), seed=seed) for lib in (ndl, torch))
        close(ours.train(3), theirs.train(3), 1e-7)
        for count in "n_iter", "func_evals":
            assert len({int(r.optimizer.state[r.params[0]][count]) for r in (ours, theirs)}) == 1


def test_lbfgs_needs_no_zero_grad_and_leaves_unused_parameters_alone(backend):
    x, unused = leaf([-1.2, 1.0]), leaf([3.0])
    optimizer = optim.LBFGS([unused, x], max_iter=100, line_search_fn="strong_wolfe")

    def rosenbrock():
        loss = (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
        loss.backward()
        return loss

    close(optimizer.step(rosenbrock), 24.2)
    close(x, [1, 1], 1e-3)
    identical(unused, np.float32([3]))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_line_search_backs_away_from_where_the_loss_is_undefined():
    x = leaf(3.0, dtype="float64")
    optimizer = optim.LBFGS([x], lr=50, max_eval=200, line_search_fn="strong_wolfe")

    def closure():
        loss = x - x.log()
        loss.backward()
        return loss

    optimizer.step(closure)
    close(x, 1, 1e-3)


PLATEAU = "ReduceLROnPlateau", {"patience": 1, "threshold": 0.5, "cooldown": 1}
REPLAYED = [
    *[(rule, SCHEDULES[2]) for rule in RULES],
    *[(rule, ("OneCycleLR", CYCLE)) for rule in WITH_MOMENTUM],
    *[(WITH_MOMENTUM[0], schedule) for schedule in (SCHEDULES[3], SCHEDULES[5], PLATEAU)],
    *[(WITH_MOMENTUM[0], schedule) for schedule in (SCHEDULES[-1], SEQUENCES[0], SEQUENCES[-1])],
    (("SGD", {}), ("OneCycleLR", CYCLE)),
    (("RMSprop", {}), ("OneCycleLR", CYCLE)),
]


@pytest.mark.parametrize(("rule", "schedule"), REPLAYED, ids=lambda pair: pair[0])
def test_one_recording_serves_a_whole_schedule(rule, schedule, backend):
    eager, jitted = (Run(ndl, rule, schedule, "float32", wrap=f) for f in (lambda f: f, ndl.jit))
    identical(jitted.train(12), eager.train(12))
    if backend in REPLAYING:
        assert jitted.step.counts["eager"] == 0 and jitted.step.counts["replayed"] >= 9


def test_a_rule_of_ones_own_may_read_a_setting_that_the_schedule_leaves_alone(replaying):
    class Damped(optim.Optimizer):
        def update(self, p, grad, group):
            p -= group.lr.on(p.device) * group["momentum"] * grad

    w = leaf(1)
    optimizer = Damped([w], {"lr": 1, "momentum": 0.5})
    step = ndl.jit(lambda: optimizer.step((w * 1).backward))
    for optimizer.lr in 1, 2, 3, 4:
        step()
    assert step.counts["replayed"] == 2
    optimizer.param_groups[0]["momentum"] = 0.25
    step()
    close(w, -5)


def test_lbfgs_runs_eagerly_but_its_closure_replays(replaying):
    rule = "LBFGS", {"line_search_fn": "strong_wolfe", "max_iter": 4}
    expected, whole, part = Run(ndl, rule).train(4), Run(ndl, rule, wrap=ndl.jit), Run(ndl, rule)
    with pytest.warns(UserWarning, match="runs eagerly"):
        identical(whole.train(4), expected)
    closure = ndl.jit(part.closure)
    part.step = lambda: part.optimizer.step(closure)
    identical(part.train(4), expected)
    assert closure.counts["replayed"] > 10


@pytest.mark.parametrize(
    ("rule", "schedule"),
    [*REPLAYED, (("LBFGS", {"lr": 0.2, "max_iter": 2, "history_size": 4}), SCHEDULES[2])],
    ids=lambda pair: pair[0],
)
@pytest.mark.parametrize("steps", [0, 5])
def test_a_run_resumes_exactly(rule, schedule, steps, backend, tmp_path):
    first, second = (Run(ndl, rule, schedule, "float32") for _ in range(2))
    first.train(steps)
    state = [p.clone() for p in first.params], first.optimizer.state_dict()
    position = first.schedule.state_dict()
    expected = first.train(6)
    ndl.save((*state, position), tmp_path / "run")
    weights, state, position = ndl.load(tmp_path / "run")
    second.train(2)
    for p, weight in zip(second.params, weights, strict=True):
        p.data = weight
    second.optimizer.load_state_dict(state)
    second.schedule.load_state_dict(position)
    identical(second.train(6), expected)


def test_a_callable_objects_attributes_are_saved():
    class Halving:
        def __init__(self, every):
            self.every = every

        def __call__(self, epoch):
            return 0.5 ** (epoch // self.every)

    first, second = (optim.LambdaLR(optim.SGD([leaf(1)], 1), Halving(n)) for n in (1, 9))
    second.load_state_dict(first.state_dict())
    second.step()
    assert second.get_last_lr() == [0.5]


def test_a_schedule_of_ones_own_defines_get_lr():
    class Warmup(optim.LRScheduler):
        def get_lr(self):
            return [lr * (self.last_epoch + 1) / 4 for lr in self.base_lrs]

    schedule = Warmup(optimizer := optim.SGD([leaf(1)], lr=2))
    assert optimizer.lr == 0.5
    schedule.step()
    assert optimizer.lr == 1


def test_a_linear_cycle_ends_at_its_last_rate():
    schedule = optim.OneCycleLR(optim.Adam([leaf(1)]), 25, 4, anneal_strategy="linear")
    for _ in range(4):
        schedule.step()
    assert schedule.get_last_lr() == [1e-4]
    with pytest.raises(ValueError, match="all its 4 steps"):
        schedule.step()


@pytest.mark.parametrize("schedule", [*SCHEDULES, PLATEAU], ids=lambda schedule: schedule[0])
def test_a_group_added_later_is_scheduled_or_refused(schedule):
    run = Run(ndl, WITH_MOMENTUM[0], schedule)
    run.optimizer.add_param_group({"params": [leaf(1)], "lr": 1})
    if schedule[0].startswith(("CosineAnnealing", "LambdaLR", "OneCycleLR")):
        with pytest.raises(ValueError, match="after the last add_param_group"):
            run.schedule.step()
        assert run.schedule.last_epoch == 0
    else:
        run.train(8)
        assert run.schedule.get_last_lr()[2] != 1


def test_centered_rmsprop_survives_a_variance_that_rounds_below_zero(backend):
    w = leaf(np.zeros(50))
    optimizer = optim.RMSprop([w], alpha=0.5, centered=True)
    slopes = ndl.tensor(np.geomspace(1e-21, 1, 50, dtype="float32"))
    for _ in range(40):
        (w * slopes).sum().backward()
        optimizer.step()
    assert np.isfinite(w.detach().numpy()).all()


def test_a_closure_runs_with_gradients_on():
    run = Run(ndl, ("SGD", {}))
    with ndl.no_grad():
        assert run.step().item() > run.step().item()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda p: optim.RMSprop(p, alpha=-1), "alpha must be from 0 to 1"),
        (lambda p: optim.Adadelta(p, rho=2), "rho must be from 0 to 1"),
        (lambda p: optim.LBFGS([{"params": p}, {"params": [leaf(1)]}]), "one group"),
        (lambda p: optim.LBFGS(p, history_size=0), "at least 1"),
        (lambda p: optim.LBFGS(p, line_search_fn="armijo").step(list), "'strong_wolfe'"),
        (lambda p: optim.LBFGS(p).step(p[0].backward), "must return the loss"),
        (lambda p: optim.LBFGS(p).step(p[0].sum), "Call backward"),
        (lambda p: optim.LBFGS(p).load_state_dict(optim.SGD(p).state_dict()), "does not fit"),
        (lambda p: optim.LambdaLR(optim.SGD(p), [abs, abs]), "2 values, and the optimizer 1"),
        (lambda p: optim.ExponentialLR(optim.SGD(p), 0.5, 3), "load the optimizer's state"),
        (lambda p: optim.OneCycleLR(optim.SGD(p), 1, epochs=2), "needs total_steps"),
        (lambda p: optim.OneCycleLR(optim.SGD(p), 1, 9, pct_start=30), "from 0 to 1"),
        (lambda p: optim.OneCycleLR(optim.Adadelta(p), 1, 9), "cycle_momentum=False"),
        (lambda p: optim.Adagrad(p, lr_decay=-1), "lr_decay must be a finite number from 0 up"),
        (lambda p: optim.LinearLR(optim.SGD(p), 0), "start_factor must be above 0"),
        (lambda p: optim.CosineAnnealingWarmRestarts(optim.SGD(p), 2).step(-1), "from 0 up"),
        (lambda p: optim.SequentialLR(o := optim.SGD(p), [optim.LinearLR(o)], [1]), "milestone"),
        (lambda p: optim.SequentialLR(optim.SGD(p), [optim.LinearLR(optim.SGD(p))], []), "its own"),
        (lambda p: optim.SequentialLR(o := optim.SGD(p), [optim.LinearLR(o)], [], 3), "to resume"),
        (lambda p: optim.ReduceLROnPlateau(optim.SGD(p), "up"), "'min' or 'max'"),
        (lambda p: optim.ReduceLROnPlateau(optim.SGD(p), factor=1), "below 1"),
    ],
)
def test_a_mistake_is_named(call, words):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
        call([leaf(1)])


@pytest.mark.parametrize("mode", ["min", "max"])
def test_needle_torch_judges_negative_metrics_as_pytorch_does(mode, torch):
    ours, theirs = (
        lib.optim.lr_scheduler.ReduceLROnPlateau(
            lib.optim.SGD([lib.ones(1, requires_grad=True)], 1), mode, patience=1, threshold=0.1
        )
        for lib in (needle.torch, torch)
    )
    for metric in -1, -0.95, -1.02, -1.05, -0.97, -1.3:
        ours.step(metric)
        theirs.step(metric)
        assert (ours.get_last_lr(), ours.best) == (theirs.get_last_lr(), theirs.best)


def test_a_checkpoint_loads_after_the_state_was_cleared():
    a, b = leaf([1]), leaf([1])
    optimizer = optim.Adam([a, b])
    optimizer.state.clear()
    a.sum().backward()
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[a]["step"].item() == 1 and not optimizer.state[b]


def test_an_instance_may_replace_update_and_pass_on_other_settings():
    w = leaf([1])
    optimizer = optim.SGD([w], 1)
    update = optimizer.update
    optimizer.update = lambda p, grad, group: update(p, grad, {**group, "lr": 0.25})
    w.sum().backward()
    optimizer.step()
    assert w.item() == 0.75


def test_a_schedule_resumes_at_a_rate_that_something_else_has_set():
    optimizer = optim.SGD([leaf([1])], 0.5)
    schedule = optim.StepLR(optimizer, 100)
    optimizer.lr = 0.125
    saved, optimizer.lr = schedule.state_dict(), 0.5
    schedule.load_state_dict(saved)
    assert optimizer.lr == 0.125


@pytest.mark.parametrize("T_mult", [1, 2, 3])
def test_warm_restarts_go_to_an_epoch_with_a_fraction(T_mult, torch):
    ours, theirs = (
        Run(lib, ("SGD", {}), ("CosineAnnealingWarmRestarts", {"T_0": 2, "T_mult": T_mult}))
        for lib in (ndl, torch)
    )
    for epoch in 0.25, 1.9, None, None, 2, 6, 30.5, None, 7.75, None, 0:
        ours.schedule.step(epoch)
        theirs.schedule.step(epoch)
        close(ours.schedule.get_last_lr(), theirs.schedule.get_last_lr(), 1e-12)
        assert ours.schedule.last_epoch == theirs.schedule.last_epoch


def test_warm_restarts_resume_in_a_late_period():
    first = optim.CosineAnnealingWarmRestarts(optimizer := optim.SGD([leaf(1)], 1), 2, 2)
    for _ in range(17):
        first.step()
    expected = optimizer.lr
    assert optim.CosineAnnealingWarmRestarts(optimizer, 2, 2, 0, 16).get_last_lr() == [expected]


def test_dampening_spares_each_parameters_first_step(backend):
    early, late = leaf(0), leaf(0)
    optimizer = optim.SGD([early, late], 1, 0.5, dampening=0.75)
    for used in [early], [early, late], [early, late]:
        optimizer.step(ndl.stack(used).sum().backward)
    close([early.item(), late.item()], [-(1 + 0.75 + 0.625), -(1 + 0.75)])


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [("SGD", "maximize", True), ("SGD", "dampening", 0.5), ("Adam", "amsgrad", True)],
)
def test_a_replay_follows_a_setting_that_is_switched_on(name, setting, value, replaying):
    rule = name, {"momentum": 0.5} if name == "SGD" else {"betas": (0.5, 0.5), "lr": 0.1}
    plain, eager, jitted = Run(ndl, rule), Run(ndl, rule), Run(ndl, rule, wrap=ndl.jit)
    for run in plain, eager, jitted:
        run.train(4)
    for run in eager, jitted:
        setattr(run.optimizer, setting, value)
    identical(jitted.train(6), expected := eager.train(6))
    assert (plain.train(6) != expected).any()


def test_the_line_search_goes_on_where_a_float32_loss_is_flat():
    x = leaf([1, -2])
    optimizer = optim.LBFGS([x], line_search_fn="strong_wolfe")

    def closure():
        loss = 1e9 + (x * x).sum()
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    close(x, [0, 0], 1e-6)
