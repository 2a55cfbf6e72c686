"""The races on the larger models."""

import re
from collections.abc import Iterable, Mapping
from statistics import geometric_mean

from benchmarks.harness import Arena, Entry, Score, memory, milliseconds, speedup, table
from benchmarks.models import DISTILGPT2, LSTM, MODELS, Model, Wide
from benchmarks.workloads import NETWORKS

LOSS_TOLERANCE = 1e-3
ROUNDED_LOSS_TOLERANCE = 0.03
SAMPLED_LOSS_TOLERANCE = 0.03  # the VAE draws noise, which differs between the libraries

UNTUNED = (
    "mobilenet", "unet", "dcgan", "resnet18_inference", "vit", "llama", "vae", "ppo_update",
    "ppo_rollout", "gpt2_decoding",
)  # fmt: skip

CONTESTANTS = {
    "needle jit": ("with_needle", True),
    "needle eager": ("with_needle", False),
    "PyTorch": ("with_torch", False),
    "torch.compile": ("with_torch", True),
    "JAX jit": ("jax_models",),
}


def entry(who: str, sizes: Model) -> Entry:
    module, *args = CONTESTANTS[who]
    return Entry(module, "model_step", (sizes, *args))


def race(sizes: Model, contestants: Iterable[str], rounds: int) -> dict[str, Score]:
    """Each race starts new processes, so that their peak memory is this model's."""
    entries = {who: entry(who, sizes) for who in contestants}
    with Arena(rounds) as arena:
        return arena.race(entries, LOSS_TOLERANCE)


def _times(scores: Mapping[str, Score]) -> dict[str, str]:
    cells = {who: milliseconds(score) for who, score in scores.items()}
    peers = [score for who, score in scores.items() if not who.startswith("needle")]
    if "needle jit" in scores and peers:
        cells["jit vs fastest peer"] = f"**{speedup(scores['needle jit'], peers)}**"
    for label, ours, theirs in (
        ("eager vs PyTorch", "needle eager", "PyTorch"),
        ("jit vs eager", "needle jit", "needle eager"),
    ):
        if ours in scores and theirs in scores:
            cells[label] = f"**{speedup(scores[ours], [scores[theirs]])}**"
    return cells


def _memory(scores: Mapping[str, Score]) -> dict[str, str]:
    return {who: memory(score) for who, score in scores.items()}


def _report(results: Mapping[str, Mapping[str, Score]]) -> None:
    for title, cells in (
        ("Milliseconds a step, with AdamW", _times),
        ("Peak MB of the process (the part added after its imports)", _memory),
    ):
        columns = [cells(scores) for scores in results.values()]
        table(title, ["", *results], [[row, *(c[row] for c in columns)] for row in columns[0]])


def models(
    rounds: int, chosen: Mapping[str, Model] = MODELS, contestants: Iterable[str] = CONTESTANTS
) -> dict[str, dict[str, Score]]:
    results = {name: race(sizes, contestants, rounds) for name, sizes in chosen.items()}
    _report(results)
    return results


def untuned(rounds: int, pattern: str = "") -> None:
    rows, ratios = [], []
    for name in filter(re.compile(pattern).search, UNTUNED):
        entries = {
            "needle eager": Entry("with_needle", "untuned_model", (name, False)),
            "needle jit": Entry("with_needle", "untuned_model", (name, True)),
            "PyTorch": Entry("with_torch", "untuned_model", (name,)),
        }
        with Arena(rounds) as arena:
            tolerance = SAMPLED_LOSS_TOLERANCE if name == "vae" else LOSS_TOLERANCE
            eager, jit, theirs = arena.race(entries, tolerance).values()
        ratios += [theirs.seconds / eager.seconds, theirs.seconds / jit.seconds]
        speeds = milliseconds(theirs), speedup(eager, [theirs]), speedup(jit, [theirs])
        rows.append([name, *speeds, memory(eager), memory(theirs)])
    table(
        f"PyTorch programs under needle.torch. The geometric mean is {geometric_mean(ratios):.2f}x",
        ["model", "PyTorch, ms", "eager", "jit", "peak MB: eager", "PyTorch"],
        rows,
    )


def bfloat16(rounds: int, chosen: Mapping[str, Model] = MODELS) -> None:
    rows = []
    for name, sizes in ({**chosen, "wide": Wide()} if chosen == MODELS else chosen).items():
        entries = {
            "float32": Entry("with_needle", "model_step", (sizes, True)),
            "autocast": Entry("with_needle", "model_step", (sizes, True, True)),
            "PyTorch": Entry("with_torch", "model_step", (sizes, False, True)),
        }
        with Arena(rounds) as arena:
            full, ours, theirs = arena.race(entries, ROUNDED_LOSS_TOLERANCE).values()
        times = map(milliseconds, (full, ours, theirs))
        rows.append([name, *times, speedup(ours, [full]), speedup(ours, [theirs])])
    entries = {
        "float32": Entry("with_needle", "train", (NETWORKS["mlp"], True)),
        "autocast": Entry("with_needle", "train_in_bfloat16", (NETWORKS["mlp"],)),
    }
    with Arena(rounds) as arena:
        full, ours = arena.race(entries, ROUNDED_LOSS_TOLERANCE).values()
    rows.append(["mlp, an epoch", *map(milliseconds, (full, ours)), "", speedup(ours, [full]), ""])
    header = ["", "float32", "autocast", "PyTorch's autocast", "vs float32", "vs PyTorch"]
    table("Milliseconds a step, with jit", header, rows)


def long_lstm(rounds: int) -> None:
    short, rows = LSTM(), []
    long = short._replace(length=10 * short.length)
    for who in "needle jit", "needle eager", "PyTorch":
        entries = {str(sizes): entry(who, sizes) for sizes in (short, long)}
        with Arena(rounds) as arena:
            first, second = arena.race(entries, tolerance=float("inf")).values()
        rows.append([who, milliseconds(first), milliseconds(second), speedup(first, [second])])
    header = ["", f"length {short.length}", f"length {long.length}", "ratio"]
    table("Milliseconds a step of the LSTM", header, rows)


def large_model(rounds: int) -> None:
    contestants = "needle jit", "needle eager", "PyTorch"
    _report({"distilgpt2's shape": race(DISTILGPT2, contestants, min(rounds, 3))})


def inference(rounds: int) -> None:
    rows = []
    with Arena(rounds) as arena:
        for title, task in (
            ("softmax of shape (1, 2)", "softmax"),
            ("an action of a 4-128-2 policy, from an array to an int", "action"),
            ("the resnet, on one image", "resnet"),
            ("a sample of 200 characters from the gpt", "gpt"),
        ):
            entries = {who: Entry(f"with_{who}", "infer", (task,)) for who in ("needle", "torch")}
            ours, theirs = arena.race(entries, LOSS_TOLERANCE).values()
            times = (f"{score.seconds * 1e6:,.1f}" for score in (ours, theirs))
            rows.append([title, *times, speedup(ours, [theirs])])
    table("Microseconds at batch 1, without jit", ["work", "needle", "PyTorch", "ratio"], rows)
