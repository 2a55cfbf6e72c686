import numpy as np

from benchmarks import workloads as w
from benchmarks.harness import Job


def train(net: w.Network) -> Job:
    """Backpropagation by hand, in place wherever numpy allows."""
    X, y = net.data()
    weights, rows = net.weights(), np.arange(net.batch)
    grads, means, squares = ([np.zeros_like(a) for a in weights] for _ in range(3))
    layers, layer_grads = net.layers(weights), net.layers(grads)
    batches = [(X[i : i + net.batch], y[i : i + net.batch]) for i in range(0, len(X), net.batch)]
    # Scaling the smallest array by lr saves a pass over each weight.
    scale = (1 + net.regression) / net.batch * (1 if net.rule == "adam" else net.lr)
    (beta1, beta2), t = w.BETAS, 0

    def backpropagate(x: w.Array, targets: w.Array) -> None:
        inputs = []
        for i, (weight, bias) in enumerate(layers):
            inputs.append(np.maximum(x, 0, out=x) if i else x)
            x = x @ weight
            if bias is not None:
                x += bias
        if net.regression:
            x -= targets
        else:
            x -= x.max(1, keepdims=True)
            np.exp(x, out=x)
            x /= x.sum(1, keepdims=True)
            x[rows, targets] -= 1
        x *= scale
        for i in reversed(range(len(layers))):
            np.matmul(inputs[i].T, x, out=layer_grads[i][0])
            if layers[i][1] is not None:
                x.sum(0, out=layer_grads[i][1])
            if i:
                x = x @ layers[i][0].T
                x *= inputs[i] > 0

    def epoch() -> None:
        nonlocal t
        for batch in batches:
            backpropagate(*batch)
            t += 1
            for weight, g, m, v in zip(weights, grads, means, squares, strict=True):
                if net.rule == "momentum":
                    m *= w.MOMENTUM
                    m += g
                elif net.rule == "adam":
                    root = (1 - beta2**t) ** 0.5
                    m *= beta1
                    m += g
                    v *= beta2
                    v += np.square(g, out=g)
                    np.sqrt(v, out=g)
                    g += w.EPS * root / (1 - beta2) ** 0.5
                    np.divide(m, g, out=g)
                    g *= net.lr * root * (1 - beta1) / (1 - beta2) ** 0.5 / (1 - beta1**t)
                weight -= m if net.rule == "momentum" else g

    return Job(epoch, lambda: net.loss(weights))


def matmul(m: int, k: int, n: int, order: str) -> Job:
    a, b = w.matrices(m, k, n, order, np.asarray)
    return Job(lambda: a @ b, lambda: w.checksum(a @ b))
