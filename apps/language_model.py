"""Learns to predict a text's next character, and then writes more of it."""

import math
import zlib
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import needle as ndl
from needle.apps.common import checkpoints, cli, plots
from needle.apps.text import corpus
from needle.apps.text.models import CONTEXT, MODELS

TRAIN_FRACTION = 0.9
WARMUP_STEPS = 100
MAX_NORM = 1.0  # of the gradient
SAVE_EVERY = 100  # steps
EVAL_BATCH = 16

Model = Callable[..., ndl.Tensor]


def losses(model: Model, windows: ndl.Tensor) -> ndl.Tensor:
    """The loss on each token of each window but its first, predicted from those before it."""
    logits, targets = model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten()
    return ndl.nn.functional.cross_entropy(logits, targets, reduction="none")


def windows_at(tokens: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return tokens[starts[:, None] + np.arange(CONTEXT + 1)]


def learning_rate(step: int, peak: float, decay_steps: int) -> float:
    """Linear warmup to `peak`, then cosine decay to a tenth of it. Steps count from 1."""
    if step <= WARMUP_STEPS:
        return peak * step / WARMUP_STEPS
    if step >= decay_steps:
        return peak / 10
    progress = (step - WARMUP_STEPS) / (decay_steps - WARMUP_STEPS)
    return peak * (0.1 + 0.9 * (1 + math.cos(math.pi * progress)) / 2)


def check_loss(loss: float, vocab_size: int) -> None:
    if not loss < 100 * math.log(vocab_size + 1):
        raise FloatingPointError(f"training diverged, with a loss of {loss:.5g}; lower --lr")


def train(
    model: ndl.nn.Module, tokens: np.ndarray, options: Namespace, settings: dict[str, Any]
) -> checkpoints.History:
    """Learn from random windows, and return each step's loss. `settings` tell this run apart."""
    leader, device = not options.mpi or ndl.distributed.rank == 0, ndl.device(options.device)
    weights = list(model.parameters())
    groups = [
        {"params": [w for w in weights if w.ndim == 2], "weight_decay": 0.1},
        {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer: Any = ndl.optim.AdamW(groups, betas=(0.9, 0.99))
    objects = {"model": model, "optimizer": optimizer}
    checkpoint = options.checkpoint if leader else None
    history = checkpoints.resume(checkpoint, settings, objects) if checkpoint else []
    if options.mpi:
        optimizer = ndl.distributed.DataParallel(optimizer, MAX_NORM)
        history = ndl.distributed.broadcast(history)

    def train_step(windows: ndl.Tensor) -> ndl.Tensor:
        loss = losses(model, windows).mean()
        loss.backward()
        if not options.mpi:  # on MPI, the optimizer clips the mean of the ranks' gradients
            ndl.optim.clip_grad_norm(weights, MAX_NORM)
        optimizer.step()
        return loss

    run = train_step if options.no_jit else ndl.jit(train_step)
    steps = range(len(history) + 1, options.steps + 1)
    with tqdm(steps, unit="step", leave=False, disable=None if leader else True) as bar:
        for step in bar:
            optimizer.lr = learning_rate(step, options.lr, options.decay_steps)
            starts = np.random.randint(len(tokens) - CONTEXT, size=options.batch, dtype=np.int64)
            windows = ndl.from_numpy(windows_at(tokens, starts), device)
            loss = run(optimizer.share(windows) if options.mpi else windows).item()
            check_loss(loss, settings["characters"])
            history.append([loss])
            bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            if checkpoint and (step % SAVE_EVERY == 0 or step == options.steps):
                checkpoints.save(checkpoint, settings, objects, history)
    return history


@ndl.no_grad()
def validate(model: Model, tokens: np.ndarray, device: ndl.Device) -> float:
    """The mean loss on every token but the first, in windows that follow one another."""
    starts = np.arange(0, len(tokens) - 1, CONTEXT)
    padded = np.pad(tokens, (0, CONTEXT))  # the models are causal, so this changes nothing
    batches = ndl.from_numpy(windows_at(padded, starts), device).split(EVAL_BATCH)
    every_loss = ndl.cat([losses(model, windows) for windows in batches])
    return every_loss[: len(tokens) - 1].mean().item()


@ndl.no_grad()
def sample(
    model: Model, prompt: np.ndarray, length: int, temperature: float, device: ndl.Device
) -> list[int]:
    """The prompt, and `length` tokens more, each drawn from softmax(logits / temperature)."""
    tokens = prompt.tolist()
    for _ in range(length):
        seen = tokens[-CONTEXT:]
        padded = seen + [0] * (CONTEXT - len(seen))  # one shape, so that jit replays
        logits = model(ndl.tensor([padded], device=device))[0, len(seen) - 1].numpy()
        # The Gumbel-max trick: the argmax of logits plus this noise is such a draw.
        noise = np.random.gumbel(scale=temperature, size=len(logits))
        tokens.append(int(np.argmax(logits + noise)))
    return tokens


def parser() -> cli.Parser:
    flags = cli.Parser(__doc__)
    add = flags.add_argument
    add("text", nargs="?", type=Path, help="a text file; without one, Python's manual")
    add("--encoding", default="utf-8", help="such as cp1252, shift_jis or utf-16")
    add("--model", choices=MODELS, default="gpt", help="the network")
    add("--steps", type=cli.count, default=2000, help="training steps")
    add("--batch", type=cli.count, default=12, help=f"windows of {CONTEXT} characters per step")
    add("--lr", type=cli.positive, default=0.001, help="the peak learning rate")
    add("--decay-steps", type=cli.count, default=2000, help="the length of the cosine decay")
    add("--prompt", help="how the sample starts; without one, as the text does")
    add("--length", type=cli.count, default=500, help="characters to add to the prompt")
    add("--temperature", type=cli.non_negative, default=0.8, help="0 is greedy")
    add("--checkpoint", type=cli.output_file, metavar="FILE", help="save as it goes, and resume")
    add("--mpi", action="store_true", help="share each batch among MPI ranks")
    return flags


def main() -> None:
    options = parser().parse_args()
    device = ndl.device(options.device)
    if options.mpi and options.batch < (ranks := ndl.distributed.world_size):
        raise ValueError(f"--batch {options.batch} is too small to share among {ranks} ranks")
    cli.check_distinct(text=options.text, checkpoint=options.checkpoint, plot=options.plot)
    plots.check(options.plot)

    text = corpus.read(options.text, options.encoding) if options.text else corpus.python_manual()
    vocabulary = corpus.Vocabulary(text)
    tokens = vocabulary.encode(text)
    if len(tokens) < (least := math.ceil((CONTEXT + 1) / TRAIN_FRACTION)):
        raise ValueError(
            f"{options.text} is too short: it has {len(tokens)} characters, and needs {least}"
        )
    training, validation = np.split(tokens, [int(TRAIN_FRACTION * len(tokens))])
    prompt = vocabulary.encode(corpus.normalize(options.prompt)) if options.prompt else tokens[:1]

    ndl.manual_seed(options.seed)
    model = MODELS[options.model](len(vocabulary)).to(device)
    settings = {
        "model": type(model).__name__,
        "text": f"of checksum {zlib.crc32(text.encode()):08x}",
        "characters": len(vocabulary),
        "--seed": options.seed,
        "--batch": options.batch,
        "--lr": options.lr,
        "--decay-steps": options.decay_steps,
    }
    with ndl.autocast(options.bf16):
        history = train(model, training, options, settings)
    if options.mpi and ndl.distributed.rank > 0:
        return

    forward = model if options.no_jit else ndl.jit(model)
    loss = validate(forward, validation, device)
    check_loss(loss, len(vocabulary))
    print(f"validation loss {loss:.4f}", flush=True)
    print(vocabulary.decode(sample(forward, prompt, options.length, options.temperature, device)))
    if options.plot:
        plots.language_model(options.plot, np.array(history)[:, 0], loss)


if __name__ == "__main__":
    cli.run(main)
