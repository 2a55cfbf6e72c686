"""Recurrent layers, which run over a sequence, and their cells, which take one step.

In the updates, each gate is its own part of x @ weight_ih.T + h @ weight_hh.T, with the biases.
"""

from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from needle import ops
from needle.autograd import Operand, Tensor, as_tensor
from needle.backend import Shape
from needle.backend.devices import DeviceLike
from needle.nn.dropout import check_probability, dropout
from needle.nn.linear import project, uniform
from needle.nn.module import Layer
from needle.ops import relu, sigmoid, tanh
from needle.ops.factories import zeros
from needle.ops.recurrent import CellType, State, step, unroll


def tanh_update(gate: Tensor, h: Tensor) -> State:
    return (tanh(gate),)


def relu_update(gate: Tensor, h: Tensor) -> State:
    return (relu(gate),)


def gru_update(*inputs: Tensor) -> State:
    """A GRU keeps the two products apart, since its reset gate scales a part of h's alone."""
    h_reset, h_update, h_new, x_reset, x_update, x_new, h = inputs
    reset, update = sigmoid(x_reset + h_reset), sigmoid(x_update + h_update)
    new = tanh(x_new + reset * h_new)
    return (new + update * (h - new),)


def lstm_update(
    input_gate: Tensor, forget_gate: Tensor, new: Tensor, output_gate: Tensor, h: Tensor, c: Tensor
) -> State:
    c = sigmoid(forget_gate) * c + sigmoid(input_gate) * tanh(new)
    return sigmoid(output_gate), c


def lstm_output(output_gate: Tensor, c: Tensor) -> State:
    return output_gate * tanh(c), c


CELL_TYPES = {
    "RNN_TANH": CellType(tanh_update, gates=1),
    "RNN_RELU": CellType(relu_update, gates=1),
    "GRU": CellType(gru_update, gates=3, sums=2),
    "LSTM": CellType(lstm_update, gates=4, states=2, finish=lstm_output),
}


def _plain_mode(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"RNN: nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
    return f"RNN_{nonlinearity.upper()}"


class Recurrent(Layer):
    """What layers and cells share. Each set of weights has a suffix to its names, such as "_l0"."""

    mode: str
    input_size: int
    hidden_size: int
    bias: bool
    proj_size = 0

    def _add_weights(
        self, suffix: str, inputs: int, device: DeviceLike, dtype: DTypeLike | None
    ) -> None:
        if inputs < 1 or self.hidden_size < 1:
            raise ValueError(
                f"{type(self).__name__}: input_size and hidden_size must be at least 1, "
                f"not {inputs} and {self.hidden_size}"
            )
        rows = CELL_TYPES[self.mode].gates * self.hidden_size
        shapes: dict[str, Shape] = {
            "weight_ih": (rows, inputs),
            "weight_hh": (rows, self.proj_size or self.hidden_size),
        }
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if self.proj_size:
            shapes["weight_hr"] = self.proj_size, self.hidden_size
        for name, shape in shapes.items():
            setattr(self, name + suffix, uniform(shape, self.hidden_size**-0.5, device, dtype))

    def _sums(self, x: Tensor, suffix: str) -> list[Tensor]:
        """All of the gates that does not depend on h. Its product is added to the first."""
        own = vars(self)
        weight = own["weight_ih" + suffix]
        bias_ih = own["bias_ih" + suffix] if self.bias else None
        bias_hh = own["bias_hh" + suffix] if self.bias else None
        if self.mode != "GRU":
            return [project(x, weight, None if bias_ih is None else bias_ih + bias_hh)]
        x = project(x, weight, bias_ih)
        if bias_hh is None:
            bias_hh = zeros((), dtype=x.dtype, device=x.device)
        return [ops.broadcast_to(bias_hh, x.shape), x]

    def _initial_state(self, given: Any, leading: Shape, x: Tensor) -> State:
        """The given state, checked, or else zeros."""
        name, shapes = type(self).__name__, [(*leading, self.proj_size or self.hidden_size)]
        if self.mode == "LSTM":
            shapes.append((*leading, self.hidden_size))
        if given is None:
            return tuple(zeros(shape, dtype=x.dtype, device=x.device) for shape in shapes)
        if self.mode != "LSTM":
            if isinstance(given, tuple):
                raise TypeError(f"{name}: the state is one tensor, not a tuple")
            given = (given,)
        elif not isinstance(given, tuple | list) or len(given) != 2:
            raise TypeError(f"{name}: the state is a pair of tensors, (h, c)")
        state = tuple(as_tensor(part, beside=x) for part in given)
        for part, shape in zip(state, shapes, strict=True):
            if part.shape != shape:
                raise ValueError(
                    f"{name}: for the input {x.shape}, the state must be {shape}, not {part.shape}"
                )
        return state


class RNNCellBase(Recurrent):
    weight_ih: Tensor
    weight_hh: Tensor

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self._add_weights("", input_size, device, dtype)

    def forward(self, input: Operand, hx: Any = None) -> Any:
        """Return the state after `hx`, for an (n, input_size) or (input_size,) input."""
        x = as_tensor(input, beside=self.weight_ih)
        if x.ndim not in (1, 2) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{type(self).__name__}: expected (n, {self.input_size}) or ({self.input_size},), "
                f"not the shape {x.shape}"
            )
        state = self._initial_state(hx, x.shape[:-1], x)
        state = step(CELL_TYPES[self.mode], self.weight_hh, self._sums(x, ""), state)
        return state if self.mode == "LSTM" else state[0]


class RNNCell(RNNCellBase):
    """One time step of an `RNN`: `cell(x, h)` returns the next h. The state defaults to zeros."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.mode, self.nonlinearity = _plain_mode(nonlinearity), nonlinearity
        super().__init__(input_size, hidden_size, bias, device=device, dtype=dtype)


class GRUCell(RNNCellBase):
    """One time step of a `GRU`: `cell(x, h)` returns the next h. The state defaults to zeros."""

    mode = "GRU"


class LSTMCell(RNNCellBase):
    """One time step of an `LSTM`: `cell(x, (h, c))` returns the next (h, c)."""

    mode = "LSTM"


class RNNBase(Recurrent):
    weight_ih_l0: Tensor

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
        *,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        name = type(self).__name__
        if num_layers < 1:
            raise ValueError(f"{name}: num_layers must be at least 1, not {num_layers}")
        if proj_size and not (self.mode == "LSTM" and 0 < proj_size < hidden_size):
            raise ValueError(f"{name}: only an LSTM has a proj_size, which is below hidden_size")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout = bias, batch_first, check_probability(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        outputs = (proj_size or hidden_size) * len(self._directions())
        for layer in range(num_layers):
            for direction in self._directions():
                self._add_weights(
                    f"_l{layer}{direction}", outputs if layer else input_size, device, dtype
                )

    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def forward(self, input: Operand, hx: Any = None) -> tuple[Tensor, Any]:
        """Return the last layer's h at every time step, and the final state of every layer.

        The input is (length, n, input_size), (n, length, input_size) with `batch_first`, or
        (length, input_size). The initial state `hx` is (layers * directions, n, hidden_size),
        without n for an unbatched input, and defaults to zeros. An LSTM's state is a pair of those.
        """
        x = as_tensor(input, beside=self.weight_ih_l0)
        time = 1 if self.batch_first and x.ndim == 3 else 0
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size or x.shape[time] == 0:
            leading = "n, length" if self.batch_first else "length, n"
            raise ValueError(
                f"{type(self).__name__}: expected ({leading}, {self.input_size}) or that without "
                f"n, with a length above 0, not the shape {x.shape}"
            )
        batch = (x.shape[1 - time],) if x.ndim == 3 else ()
        first = self._initial_state(hx, (self.num_layers * len(self._directions()), *batch), x)
        x, last = self._run_layers(x.transpose(0, 1) if time else x, first, self._unroll)
        return x.transpose(0, 1) if time else x, last if self.mode == "LSTM" else last[0]

    def _run_layers(
        self, x: Tensor, first: State, run: Callable[[Tensor, State, str], tuple[Tensor, State]]
    ) -> tuple[Tensor, State]:
        finals: list[State] = []
        for layer in range(self.num_layers):
            if layer > 0:
                x = dropout(x, self.dropout, self.training)
            outputs = []
            for direction in self._directions():
                state = tuple(part[len(finals)] for part in first)
                output, state = run(x, state, f"_l{layer}{direction}")
                outputs.append(output)
                finals.append(state)
            x = ops.cat(outputs, -1) if self.bidirectional else outputs[0]
        return x, tuple(ops.stack(parts) for parts in zip(*finals, strict=True))

    def _unroll(self, x: Tensor, state: State, suffix: str) -> tuple[Tensor, State]:
        """Run one layer in one direction."""
        if x.ndim == 2:
            output, state = self._unroll(x[:, None], tuple(part[None] for part in state), suffix)
            return output[:, 0], tuple(part[0] for part in state)
        backwards = suffix.endswith("_reverse")
        histories = self._histories(x[::-1] if backwards else x, state, suffix)
        output = histories[0][1:].clone()
        return output[::-1] if backwards else output, tuple(part[-1] for part in histories)

    def _histories(self, x: Tensor, state: State, suffix: str) -> State:
        own = vars(self)
        weight, projection = own["weight_hh" + suffix], own.get("weight_hr" + suffix)
        return unroll(CELL_TYPES[self.mode], weight, self._sums(x, suffix), state, projection)


class RNN(RNNBase):
    """A recurrent neural network. `layer(x, h)` returns (output, h). Each time step computes

        h = tanh(W_ih x + b_ih + W_hh h + b_hh)

    or the same with `nonlinearity="relu"`. `num_layers` layers are stacked, with `dropout` between
    them. With `bidirectional`, each layer also runs backward in time, and concatenates the two
    outputs. As in PyTorch, the weights are (out, in), have names such as `weight_ih_l0`, and start
    uniform within ±1 / sqrt(hidden_size).
    """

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
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.mode, self.nonlinearity = _plain_mode(nonlinearity), nonlinearity
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *settings, device=device, dtype=dtype)


class GRU(RNNBase):
    """A gated recurrent unit network. `layer(x, h)` returns (output, h). Each time step computes

        r = sigmoid(W_ir x + b_ir + W_hr h + b_hr)
        z = sigmoid(W_iz x + b_iz + W_hz h + b_hz)
        n = tanh(W_in x + b_in + r * (W_hn h + b_hn))
        h = (1 - z) * n + z * h

    Each weight stacks its parts in the order r, z, n. The arguments are those of `RNN`.
    """

    mode = "GRU"


class LSTM(RNNBase):
    """A long short-term memory network. `layer(x, (h, c))` returns (output, (h, c)).

        i, f, g, o = the four parts of W_ih x + b_ih + W_hh h + b_hh
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    With `proj_size`, a further matrix projects h to that width at each time step. The other
    arguments are those of `RNN`.

    >>> from needle import randn
    >>> output, (h, c) = LSTM(16, 32, num_layers=2, batch_first=True)(randn(8, 20, 16))
    >>> output.shape, h.shape
    ((8, 20, 32), (2, 8, 32))
    """

    mode = "LSTM"
