"""Trains a small network on scikit-learn's digits, a thousand steps to a launch."""

import itertools
from collections.abc import Iterator

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jax_keel

optimizer = optax.adam(2e-3)


def predict(layers: list, x: jax.Array) -> jax.Array:
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def step(state: tuple, batch: tuple, control: jax_keel.Control) -> tuple[tuple, jax.Array]:
    (layers, moments), (x, y) = state, batch
    loss, gradients = jax.value_and_grad(
        lambda layers: optax.softmax_cross_entropy_with_integer_labels(predict(layers, x), y).mean()
    )(layers)
    updates, moments = optimizer.update(gradients, moments)
    return (optax.apply_updates(layers, updates), moments), loss


def endless_batches(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> Iterator[tuple]:
    while True:
        rows = rng.integers(len(x), size=16)
        yield x[rows], y[rows]


def main() -> None:
    rng = np.random.default_rng(0)
    x, y = load_digits(return_X_y=True)
    order = rng.permutation(len(x))
    x, y = (x[order] / 16).astype(np.float32), y[order].astype(np.int32)
    layers = [(rng.normal(0, i**-0.5, (i, o)), np.zeros(o)) for i, o in itertools.pairwise((64, 64, 64, 10))]

    batches = endless_batches(x[300:], y[300:], rng)
    loop = jax_keel.sink(step, (layers, optimizer.init(layers)), batches, sink_size=1000, progress=True)
    for losses in loop:
        if losses.mean() < 0.01 or loop.steps >= 20_000:
            break
    accuracy = (predict(loop.state[0], x[:300]).argmax(1) == y[:300]).mean()
    print(f"{loop.steps} steps, test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
