from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import workloads as w
from benchmarks.harness import Job


def _cross_entropy(z: Any, y: Any) -> Any:
    return -(jax.nn.log_softmax(z) * jax.nn.one_hot(y, z.shape[1])).sum(1).mean()


def _trainer(
    net: w.Network,
    loss: Callable[..., Any],
    arrays: list[w.Array],
    scan: bool,
    judge: Callable[[list[Any]], float],
) -> Job:
    def step(state: Any, batch: Any) -> tuple[Any, None]:
        layers, t = state
        grads = jax.grad(loss)([layer[0] for layer in layers], *batch, t)
        kept = len(layers[0])
        padded = [(*layer, None, None)[:3] for layer in layers]
        new = [
            net.updated(a, g, m, v, t + 1)[:kept]
            for (a, m, v), g in zip(padded, grads, strict=True)
        ]
        return (new, t + 1), None

    moments = ("sgd", "momentum", "adam").index(net.rule)
    layers = [(jnp.array(a), *(jnp.zeros_like(a) for _ in range(moments))) for a in arrays]
    state = layers, jnp.zeros(())
    stacked = [a.reshape(net.steps, net.batch, *a.shape[1:]) for a in net.data()]
    if scan:
        calls = [tuple(map(jnp.array, stacked))]
        run = jax.jit(lambda state, xs: jax.lax.scan(step, state, xs), donate_argnums=0)
    else:
        calls = [tuple(map(jnp.array, batch)) for batch in zip(*stacked, strict=True)]
        run = jax.jit(step, donate_argnums=0)

    def epoch() -> None:
        nonlocal state
        for call in calls:
            state, _ = run(state, call)
        jax.block_until_ready(state)

    return Job(epoch, lambda: judge([layer[0] for layer in state[0]]))


def train(net: w.Network, scan: bool) -> Job:
    def loss(weights: list[Any], x: Any, y: Any, t: Any) -> Any:
        z = net.forward(weights, x, jax.nn.relu)
        return ((z - y) ** 2).mean() if net.regression else _cross_entropy(z, y)

    return _trainer(net, loss, net.weights(), scan, net.loss)


def _conv(x: Any, weight: Any, padding: str) -> Any:
    layouts = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, weight, (1, 1), padding, dimension_numbers=layouts)


def cnn() -> Job:
    def logits(weights: list[Any], x: Any, t: Any = None) -> Any:
        x = x.reshape(-1, 28, 28, 1)
        for i in 0, 2:
            x = _conv(x, weights[i], "VALID") + weights[i + 1]
            n, half = len(x), x.shape[1] // 2
            # This is faster than reduce_window.
            x = jax.nn.relu(
                x[:, : 2 * half, : 2 * half].reshape(n, half, 2, half, 2, -1).max((2, 4))
            )
        x = jax.nn.relu(x.transpose(0, 3, 1, 2).reshape(n, -1) @ weights[4] + weights[5])
        if t is not None:
            keep = 1 - w.CNN_DROPOUT
            x = x * jax.random.bernoulli(jax.random.key(t.astype(int)), keep, x.shape) / keep
        return x @ weights[6] + weights[7]

    def accuracy(weights: list[Any]) -> float:
        X, y = (a[:5000].reshape(50, 100, -1) for a in w.mnist())
        hits = [
            logits(weights, x).argmax(1) == labels[:, 0] for x, labels in zip(X, y, strict=True)
        ]
        return float(jnp.array(hits).mean())

    net = w.Network((784, 10), w.CNN_BATCH, 60_000 // w.CNN_BATCH, "momentum", w.CNN_LR)
    arrays = [a.transpose(2, 3, 1, 0) if a.ndim == 4 else a for a in w.cnn_weights()]
    return _trainer(
        net, lambda ws, x, y, t: _cross_entropy(logits(ws, x, t), y), arrays, False, accuracy
    )


def conv_layer() -> Job:
    x, seed = (jnp.array(w.normal(*w.LAYER_IMAGES, seed=i).transpose(0, 2, 3, 1)) for i in range(2))
    weight = jnp.array(w.normal(*w.LAYER_WEIGHTS).transpose(2, 3, 1, 0))

    @jax.jit
    def everything(x: Any, weight: Any, seed: Any) -> Any:
        y, pull_back = jax.vjp(lambda *xs: _conv(*xs, "SAME"), x, weight)
        return y, pull_back(seed)

    def both() -> Any:
        return jax.block_until_ready(everything(x, weight, seed))[1]

    return Job(both, lambda: sum(map(w.checksum, both())))
