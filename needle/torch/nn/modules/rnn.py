"""Recurrent layers and their cells."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import needle as ndl
from needle import nn
from needle.backend import HostArray
from needle.nn.recurrent import RNNBase
from needle.ops.recurrent import State
from needle.torch.nn import init
from needle.torch.nn.modules.layer import StatefulLayer, describe
from needle.torch.nn.utils.rnn import PackedSequence, sorted_lengths
from needle.torch.random import with_default_generator
from needle.torch.tensors import adopt


class _Recurrent(StatefulLayer):
    input_size: int
    hidden_size: int
    forward: Callable[..., Any]

    def reset_parameters(self) -> None:
        for x in self.parameters():
            init.uniform_(x, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def extra_repr(self) -> str:
        return describe(self, leading=(self.input_size, self.hidden_size), bias=True)


class _RNNBase(_Recurrent, RNNBase):
    @property
    def _flat_weights_names(self) -> list[str]:
        """Private in PyTorch too, but programs read it."""
        return list(self._parameters)

    def flatten_parameters(self) -> None:
        """Does nothing: it only matters to cuDNN."""

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        run = self._run_packed if isinstance(input, PackedSequence) else super().forward
        return with_default_generator.call(run, input, hx)

    def _run_packed(self, packed: PackedSequence, hx: Any) -> tuple[PackedSequence, Any]:
        x, lengths = packed.data, np.array(sorted_lengths(packed))
        times, ranks = np.nonzero(np.arange(lengths[0])[:, None] < lengths)  # of each row
        if x.shape != (len(times), self.input_size):
            raise ValueError(
                f"{type(self).__name__}: expected packed data of the shape "
                f"{(len(times), self.input_size)}, not {x.shape}"
            )
        leading = self.num_layers * len(self._directions()), len(lengths)
        first = self._initial_state(hx, leading, x)
        if hx is not None and packed.sorted_indices is not None:
            first = tuple(part[:, packed.sorted_indices] for part in first)
        y, last = self._run_layers(x, first, partial(self._unroll_packed, times, ranks, lengths))
        if packed.unsorted_indices is not None:
            last = tuple(part[:, packed.unsorted_indices] for part in last)
        return packed._replace(data=adopt(y)), last if self.mode == "LSTM" else last[0]

    def _unroll_packed(
        self,
        times: HostArray,
        ranks: HostArray,
        lengths: HostArray,
        x: Any,
        state: State,
        suffix: str,
    ) -> tuple[ndl.Tensor, State]:
        """Pad the batch and run it whole. What follows the end of a sequence is never read."""
        steps = lengths[ranks] - 1 - times if suffix.endswith("_reverse") else times
        padded = x.new_zeros(int(lengths[0]), len(lengths), x.shape[1])
        padded[steps, ranks] = x
        histories = self._histories(padded, state, suffix)
        last = tuple(part[lengths, np.arange(len(lengths))] for part in histories)
        return histories[0][steps + 1, ranks], last

    def extra_repr(self) -> str:
        return describe(
            self, leading=(self.input_size, self.hidden_size), proj_size=0, num_layers=1, bias=True,
            batch_first=False, dropout=0, bidirectional=False,
        )  # fmt: skip


class RNN(_RNNBase, nn.RNN):
    """An Elman network, with tanh or relu."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = num_layers, nonlinearity, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *settings, device=device, dtype=dtype)


class _GatedRNN(_RNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = num_layers, bias, batch_first, dropout, bidirectional, proj_size
        super().__init__(input_size, hidden_size, *settings, device=device, dtype=dtype)


class GRU(_GatedRNN, nn.GRU):
    """A gated recurrent unit network."""


class LSTM(_GatedRNN, nn.LSTM):
    """A long short-term memory network. Its state is the pair (h, c)."""


class RNNCell(_Recurrent, nn.RNNCell):
    """One time step of an RNN."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, nonlinearity, device=device, dtype=dtype)

    def extra_repr(self) -> str:
        sizes = self.input_size, self.hidden_size
        return describe(self, leading=sizes, bias=True, nonlinearity="tanh")


class _GatedCell(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device=device, dtype=dtype)


class GRUCell(_GatedCell, nn.GRUCell):
    """One time step of a GRU."""


class LSTMCell(_GatedCell, nn.LSTMCell):
    """One time step of an LSTM."""
