"""Trains a convolutional net on scikit-learn's digits, on Keel, and times a step beside stock JAX.

This is ordinary Flax and Optax code. The only line that knows of Keel is `jax_keel.enable(as_cpu=True)`.
"""

import functools
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import jax_keel

EPOCHS = 20
BATCH = 64


class Net(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.relu(nn.Conv(32, (3, 3))(images))
        x = nn.relu(nn.Conv(64, (3, 3))(x))
        x = nn.max_pool(x, (2, 2), (2, 2))
        x = nn.relu(nn.Dense(128)(x.reshape(len(x), -1)))
        return nn.Dense(10)(x)


net = Net()
optimizer = optax.adam(2e-3)


@jax.jit
def initialize(images):
    params = net.init(jax.random.key(0), images)
    return params, optimizer.init(params)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, images, labels):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(net.apply(params, images), labels).mean()

    params, moments = state
    value, gradients = jax.value_and_grad(loss)(params)
    updates, moments = optimizer.update(gradients, moments)
    return (optax.apply_updates(params, updates), moments), value


@jax.jit
def accuracy(params, images, labels):
    return (net.apply(params, images).argmax(-1) == labels).mean()


def time_step(images, labels):
    """The median seconds of a step."""
    state, images, labels = initialize(images[:1]), *jax.device_put((images, labels))
    seconds = []
    for _ in range(100):
        start = time.perf_counter()
        state, _ = jax.block_until_ready(train_step(state, images, labels))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def main():
    jax_keel.enable(as_cpu=True)
    digits = load_digits()
    images, labels = (digits.images[..., None] / 16).astype(np.float32), digits.target.astype(np.int32)
    images, test_images, labels, test_labels = train_test_split(images, labels, test_size=0.2, random_state=0)

    state = initialize(images[:1])
    shuffler = np.random.default_rng(0)
    with tqdm(range(EPOCHS), desc="Training on Keel", unit="epoch") as epochs:
        for _ in epochs:
            order = shuffler.permutation(len(images))[: len(images) // BATCH * BATCH]
            for batch in order.reshape(-1, BATCH):
                state, loss = train_step(state, images[batch], labels[batch])
            epochs.set_postfix(loss=f"{float(loss):.4f}")

    print(f"Test accuracy: {float(accuracy(state[0], test_images, test_labels)):.1%}")
    keel = time_step(images[:BATCH], labels[:BATCH])
    # Keel has taken the CPU's place in this process, so stock JAX gets another.
    os.environ.update(JAX_PLATFORMS="cpu", JAX_KEEL_AS_CPU="0")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        stock = process.submit(time_step, images[:BATCH], labels[:BATCH]).result()
    print(f"Step time: {keel * 1e3:.2f} ms on Keel, {stock * 1e3:.2f} ms on stock JAX ({stock / keel:.1f}x)")


if __name__ == "__main__":
    main()
