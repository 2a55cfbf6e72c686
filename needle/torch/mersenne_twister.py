"""How PyTorch's draws follow from the 32-bit words of MT19937.

Each function fills a vector, and advances a state of 624 words and a position. This is the
reference for backend_cpu/mersenne_twister.cpp, and runs where that is not built.
"""

import threading
from typing import Any

import numpy as np

from needle.backend import HostArray

WORDS = 624

_seeder, _seeding = np.random.RandomState(0), threading.Lock()  # a new one takes far longer


def seeded(seed: int) -> HostArray:
    with _seeding:
        _seeder.seed(seed % 2**32)
        state: Any = _seeder.get_state()
    return np.append(state[1], np.uint32(WORDS))


def _bits(count: int, state: HostArray, is_wide: bool) -> HostArray:
    """One word each, or two, of which the first is the upper half."""
    source = np.random.MT19937(0)
    source.state = {"bit_generator": "MT19937", "state": {"key": state[:-1], "pos": state[-1]}}
    words = source.random_raw(count << is_wide)
    state[:-1], state[-1] = source.state["state"]["key"], source.state["state"]["pos"]
    return words[::2] << 32 | words[1::2] if is_wide else words


def draw_uniform(out: HostArray, state: HostArray, low: float, high: float) -> None:
    steps, ends = 2 << np.finfo(out.dtype).nmant, np.array([low, high], out.dtype)
    fractions = _bits(len(out), state, out.itemsize == 8) % steps / steps
    out[:] = fractions * (ends[1] - ends[0]) + ends[0]
    out[out == ends[1]] = ends[0]


def draw_normal(out: HostArray, state: HostArray, mean: float, std: float) -> None:
    """Box and Muller's transform, on blocks of 16. If some values are over, so are the last 16."""
    draw_uniform(out, state, 0, 1)
    u, v = out[: len(out) // 16 * 16].reshape(-1, 2, 8).swapaxes(0, 1)
    radius, angle = np.sqrt(-2 * np.log(1 - u)), 2 * np.pi * v
    u[:], v[:] = radius * np.cos(angle) * std + mean, radius * np.sin(angle) * std + mean
    if len(out) % 16:
        draw_normal(out[-16:], state, mean, std)


def draw_integers(out: HostArray, state: HostArray, low: int, span: int) -> None:
    out[:] = (_bits(len(out), state, span >= 2**28) % span).view(np.int64) + low


def draw_bernoulli(out: HostArray, state: HostArray, p: float) -> None:
    draw_uniform(fractions := np.empty(len(out)), state, 0, 1)
    out[:] = fractions < p


def draw_permutation(out: HostArray, state: HostArray) -> None:
    """Fisher and Yates's shuffle, from the front."""
    order = list(range(n := len(out)))
    for i, word in enumerate(_bits(max(n - 1, 0), state, False).tolist()):
        j = i + word % (n - i)
        order[i], order[j] = order[j], order[i]
    out[:] = order
