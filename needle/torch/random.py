"""Generators. As in PyTorch, no draw reads or advances np.random."""

from __future__ import annotations

import secrets
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from needle.autograd.modes import Using
from needle.ops import random
from needle.torch import devices
from needle.torch.absent import explain_missing_names

if TYPE_CHECKING:
    from needle.torch.tensors import Tensor

__all__ = ["get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]
explain_missing_names(__name__)

_STATE = np.dtype(
    [("seed", "<u8"), ("key", "<u4", 624), ("pos", "<u4"), ("has_gauss", "<u4"), ("gauss", "<f8")]
)


class Generator(random.Generator):
    """A Mersenne Twister. A new one has a fixed seed, as in PyTorch."""

    def __init__(self, device: Any = "cpu") -> None:
        devices.usable(device)
        self.manual_seed(67280421310721)

    def manual_seed(self, seed: int) -> Self:
        self._seed = int(seed) % 2**64
        # Seeding with two words keeps this stream apart from np.random's for the same seed.
        self.stream.seed([self._seed % 2**32, self._seed >> 32])
        return self

    def seed(self) -> int:
        """Take a seed from the operating system, and return it."""
        return self.manual_seed(secrets.randbits(64)).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_state(self) -> Tensor:
        from needle.torch.tensors import as_tensor  # late, since Tensor's methods draw from here

        state: Any = self.stream.get_state()
        return as_tensor(np.array([(self._seed, *state[1:])], _STATE).view(np.uint8))

    def set_state(self, new_state: Tensor) -> Self:
        data = new_state.numpy().tobytes()
        if len(data) != _STATE.itemsize or (state := np.frombuffer(data, _STATE))["pos"] > 624:
            raise ValueError("set_state takes a state from needle's get_state or get_rng_state")
        self._seed, key, pos, has_gauss, gauss = state.item()
        self.stream.set_state(("MT19937", np.asarray(key), pos, has_gauss, gauss))
        return self


default_generator = Generator()
default_generator.seed()


def manual_seed(seed: int) -> Generator:
    return default_generator.manual_seed(seed)


def seed() -> int:
    return default_generator.seed()


def initial_seed() -> int:
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)


with_default_generator = Using(generator=default_generator)


def drawing_from(generator: Generator | None) -> Using:
    """The mode in which needle's random ops use this generator, or else the default one."""
    return with_default_generator if generator is None else Using(generator=generator)
