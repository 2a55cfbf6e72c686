"""Small scientific programs in float64, written once for every library.

Each takes a `Library`, and returns a function and its arguments. The function returns a vector.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Program = tuple[Callable[..., Any], tuple[np.ndarray, ...]]


def python_loop(step: Callable[[Any, Any], Any], state: Any, inputs: Any) -> Any:
    for x in inputs:
        state = step(state, x)
    return state


class Library(NamedTuple):
    np: Any  # its numpy
    grad: Callable[..., Any]
    asarray: Callable[[np.ndarray], Any] = np.asarray  # for the data
    loop: Callable[..., Any] = python_loop
    solve_lower: Callable[..., Any] | None = None  # if it has a triangular solver


def monte_carlo(library: Library, rows: int = 200, columns: int = 8, steps: int = 20) -> Program:
    """One leapfrog trajectory of Hamiltonian Monte Carlo, for a Bayesian logistic regression."""
    xp, rng, size = library.np, np.random.default_rng(0), 0.02
    features = library.asarray(rng.normal(size=(rows, columns)))
    labels = library.asarray(rng.integers(2, size=rows).astype(float))

    def energy(w: Any) -> Any:
        logits = features @ w
        return xp.sum(xp.log1p(xp.exp(logits)) - labels * logits) + xp.sum(w**2) / 2

    force = library.grad(energy)

    def leapfrog(state: Any, _: Any) -> Any:
        w, momentum = state
        w = w + size / 2 * momentum
        momentum = momentum - size * force(w)
        return w + size / 2 * momentum, momentum

    def trajectory(w: Any, momentum: Any) -> Any:
        return library.loop(leapfrog, (w, momentum), np.arange(steps))[0]

    return trajectory, tuple(rng.normal(size=(2, columns)) / 4)


def gaussian_process(library: Library, points: int = 200, columns: int = 3) -> Program:
    """The gradient of the marginal likelihood, by the length scales, the signal and the noise."""
    xp, rng = library.np, np.random.default_rng(0)
    inputs = rng.normal(size=(points, columns))
    targets = np.sin(inputs.sum(1, keepdims=True)) + rng.normal(size=(points, 1)) / 10
    x, y, identity = map(library.asarray, (inputs, targets, np.eye(points)))

    def loss(logs: Any) -> Any:
        scaled = x / xp.exp(logs[:-2])
        distances = xp.sum((scaled[:, None] - scaled[None]) ** 2, axis=-1)
        covariance = xp.exp(logs[-2] - distances / 2) + xp.exp(logs[-1]) * identity
        lower = xp.linalg.cholesky(covariance)
        whitened = (library.solve_lower or xp.linalg.solve)(lower, y)
        return xp.sum(whitened**2) / 2 + xp.sum(xp.log(xp.diag(lower)))

    return library.grad(loss), (np.array([0.0] * (columns + 1) + [-2.0]),)


def ode(library: Library, steps: int = 150) -> Program:
    """The gradient of a fit of the Lotka-Volterra equations, through their Runge-Kutta steps."""
    xp, dt = library.np, 0.05
    observed = library.asarray(np.random.default_rng(0).uniform(0.5, 2, (steps, 2)))

    def loss(rates: Any, start: Any) -> Any:
        a, b, c, d = rates

        def derivative(z: Any) -> Any:
            prey, predators = z
            return xp.stack([prey * (a - b * predators), predators * (c * prey - d)])

        def step(state: Any, target: Any) -> Any:
            z, total = state
            k1 = derivative(z)
            k2 = derivative(z + dt / 2 * k1)
            k3 = derivative(z + dt / 2 * k2)
            k4 = derivative(z + dt * k3)
            z = z + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            return z, total + xp.sum((z - target) ** 2)

        return library.loop(step, (start, 0.0), observed)[1]

    return library.grad(loss), (np.array([1.1, 0.4, 0.1, 0.4]), np.array([2.0, 1.0]))
