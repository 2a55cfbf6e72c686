"""The larger models in JAX: `scan` for the LSTM, channels last, forward mode for the residual."""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import models
from benchmarks.harness import Job
from benchmarks.workloads import BETAS, EPS

Weights = dict[str, Any]  # matrices are (in, out), and filters (height, width, in, out)
NORM_EPS, NORM_MOMENTUM = 1e-5, 0.1


def _cross_entropy(logits: Any, labels: Any) -> Any:
    rows = jax.nn.log_softmax(logits.reshape(len(labels), -1))
    return -jnp.take_along_axis(rows, labels[:, None], 1).mean()


def _linear(w: Weights, name: str, x: Any) -> Any:
    y = x @ w[f"{name}.weight"]
    return y + w[f"{name}.bias"] if f"{name}.bias" in w else y


def _gpt(sizes: models.GPT, w: Weights, tokens: Any, labels: Any) -> tuple[Any, Weights]:
    def norm(name: str, x: Any) -> Any:
        return jax.nn.standardize(x, epsilon=NORM_EPS) * w[f"{name}.weight"] + w[f"{name}.bias"]

    x = (w["tokens.weight"][tokens] + w["positions.weight"]).reshape(-1, sizes.width)
    for block in (f"blocks.{i}" for i in range(sizes.depth)):
        qkv = _linear(w, f"{block}.qkv", norm(f"{block}.norm1", x))
        q, k, v = jnp.split(qkv.reshape(*tokens.shape, 3 * sizes.heads, -1), 3, 2)
        heads = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += _linear(w, f"{block}.mix", heads.reshape(x.shape))
        hidden = _linear(w, f"{block}.up", norm(f"{block}.norm2", x))
        x += _linear(w, f"{block}.down", jax.nn.gelu(hidden, approximate=False))
    return _cross_entropy(norm("norm", x) @ w["tokens.weight"].T, labels), {}


def _lstm(sizes: models.LSTM, w: Weights, tokens: Any, labels: Any) -> tuple[Any, Weights]:
    def layer(x: Any, n: int) -> Any:
        def cell(state: Any, from_input: Any) -> Any:
            h, c = state
            i, f, g, o = jnp.split(from_input + h @ w[f"lstm.weight_hh_l{n}"], 4, 1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        bias, zeros = w[f"lstm.bias_ih_l{n}"] + w[f"lstm.bias_hh_l{n}"], jnp.zeros_like(x[0])
        return jax.lax.scan(cell, (zeros, zeros), x @ w[f"lstm.weight_ih_l{n}"] + bias)[1]

    x = w["tokens.weight"][tokens]
    for n in range(sizes.depth):
        x = layer(x, n)
    return _cross_entropy(_linear(w, "head", x), labels), {}


def _resnet(sizes: models.ResNet, w: Weights, images: Any, labels: Any) -> tuple[Any, Weights]:
    running = {}

    def conv(name: str, x: Any, stride: int = 1) -> Any:
        filters, layouts = w[f"{name}.0.weight"], ("NHWC", "HWIO", "NHWC")
        padding = [(len(filters) // 2,) * 2] * 2
        x = jax.lax.conv_general_dilated(
            x, filters, (stride, stride), padding, dimension_numbers=layouts
        )
        mean, var = x.mean((0, 1, 2)), x.var((0, 1, 2))
        for key, value in (f"{name}.1.running_mean", mean), (f"{name}.1.running_var", var):
            running[key] = w[key] + NORM_MOMENTUM * (value - w[key])
        scale = jax.lax.rsqrt(var + NORM_EPS) * w[f"{name}.1.weight"]
        return (x - mean) * scale + w[f"{name}.1.bias"]

    x = jax.nn.relu(conv("stem", images))
    for i, (_, _, stride) in enumerate(sizes.blocks()):
        y = conv(f"blocks.{i}.second", jax.nn.relu(conv(f"blocks.{i}.first", x, stride)))
        x = jax.nn.relu(y + (conv(f"blocks.{i}.shortcut", x, stride) if stride > 1 else x))
    return _cross_entropy(_linear(w, "head", x.mean((1, 2))), labels), running


def _pinn(sizes: models.PINN, w: Weights, points: Any) -> tuple[Any, Weights]:
    def network(x: Any) -> Any:
        for i in range(sizes.depth):
            x = jnp.tanh(_linear(w, f"layers.{2 * i}", x))
        return _linear(w, f"layers.{2 * sizes.depth}", x)

    along_x, along_t = (jnp.broadcast_to(row, points.shape) for row in jnp.eye(2))
    (u, u_x), (_, u_xx) = jax.jvp(lambda p: jax.jvp(network, [p], [along_x]), [points], [along_x])
    u_t = jax.jvp(network, [points], [along_t])[1]
    return ((u_t + u * u_x - models.VISCOSITY * u_xx) ** 2).mean(), {}


LOSSES = {models.GPT: _gpt, models.LSTM: _lstm, models.ResNet: _resnet, models.PINN: _pinn}


def model_step(sizes: models.Model) -> Job:
    def adamw(w: Any, g: Any, m: Any, v: Any, t: Any) -> tuple[Any, Any, Any]:
        m, v = BETAS[0] * m + (1 - BETAS[0]) * g, BETAS[1] * v + (1 - BETAS[1]) * g * g
        move = m / (1 - BETAS[0] ** t) / (jnp.sqrt(v / (1 - BETAS[1] ** t)) + EPS)
        return w - models.LR * (move + models.DECAY * w), m, v

    def update(state: Any, *batch: Any) -> Any:
        w, m, v, t = state
        differentiate = jax.value_and_grad(LOSSES[type(sizes)], 1, has_aux=True)
        (loss, running), g = differentiate(sizes, w, *batch)
        new = {name: adamw(w[name], g[name], m[name], v[name], t) for name in w}
        w, m, v = ({name: parts[i] for name, parts in new.items()} for i in range(3))
        return (w | running, m, v, t + 1), loss

    def placed(name: str, a: Any) -> Any:
        if a.ndim == 4:
            return jnp.array(a.transpose(2, 3, 1, 0))
        return jnp.array(a if name in ("tokens.weight", "positions.weight") else a.T)

    def step(*batch: Any) -> Any:
        nonlocal state
        state, loss = jax.block_until_ready(compiled(state, *batch))
        return loss

    weights = {name: placed(name, a) for name, a in models.weights(sizes).items()}
    state = weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.ones(())
    compiled = jax.jit(update, donate_argnums=0)
    return models.job(
        step, sizes, lambda a: jnp.array(a.transpose(0, 2, 3, 1) if a.ndim == 4 else a)
    )
