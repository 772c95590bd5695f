"""The model and step that data_parallel.py and processes.py time: a residual MLP with 100 gradient leaves."""

import jax
import jax.numpy as jnp
import numpy as np

LAYERS = 50
# Width and batch. The larger they are, the more of the time goes to matrix products.
SIZES = ((64, 64), (128, 256), (256, 256))


def draw(width, batch):
    """The layers and a batch, as NumPy arrays."""
    rng = np.random.default_rng(0)
    layers = [(rng.standard_normal((width, width), "f") / width, np.zeros(width, "f")) for _ in range(LAYERS)]
    return layers, rng.standard_normal((batch, width), "f")


def loss(layers, x):
    h = x
    for w, b in layers:
        h = h + jnp.tanh(h @ w + b)
    return jnp.mean((h - x) ** 2)


def step(layers, x, average=lambda gradients: gradients):
    return jax.tree.map(lambda p, g: p - 1e-3 * g, layers, average(jax.grad(loss)(layers, x)))
