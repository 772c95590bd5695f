"""More kinds of program, at odd sizes and in other spellings, to catch cliffs. Run with speed.py --suite."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from workloads import adam_step, cross_entropy, labels, normal, normalize, weight

WORKLOADS: dict[str, Callable] = {}
KEY = np.array([0, 5], np.uint32)


def variety(build: Callable) -> Callable:
    WORKLOADS[f"variety/{build.__name__}"] = build
    return build


@variety
def llama(rng, width=96, heads=3, length=75):
    def rms(x, gain):
        return x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * gain

    def rotate(x):
        angles = jnp.arange(length)[:, None, None] * 1e4 ** (-jnp.arange(0, x.shape[-1], 2) / x.shape[-1])
        even, odd, cos, sin = x[..., ::2], x[..., 1::2], jnp.cos(angles), jnp.sin(angles)
        return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(x.shape)

    def loss(params, tokens):
        x = params["embed"][tokens[:, :-1]]
        for q, k, v, out, gate, up, down, gains in params["blocks"]:
            q, k, v = ((rms(x, gains[0]) @ w).reshape(*x.shape[:2], heads, -1) for w in (q, k, v))
            x += jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True).reshape(x.shape) @ out
            h = rms(x, gains[1])
            x += (jax.nn.silu(h @ gate) * (h @ up)) @ down
        return cross_entropy(x @ params["embed"].T, tokens[:, 1:])

    shapes = [(width, width)] * 4 + [(width, 250), (width, 250), (250, width), (2, width)]
    blocks = [[weight(rng, *shape) for shape in shapes] for _ in range(2)]
    return adam_step(loss, {"embed": normal(rng, 301, width), "blocks": blocks}, labels(rng, 301, 6, length + 1))


@variety
def channel_first_cnn(rng):
    def loss(params, x, y):
        for kernel, bias in params["convs"]:
            x = jax.nn.leaky_relu(lax.conv(x, kernel, (1, 1), "SAME") + bias[:, None, None])
            x = lax.reduce_window(normalize(x, (0, 2, 3)), 0.0, lax.add, (1, 1, 2, 2), (1, 1, 2, 2), "VALID") / 4
        return cross_entropy(x.reshape(len(x), -1) @ params["head"], y)

    convs = [(normal(rng, o, i, n, n, scale=0.1), normal(rng, o)) for o, i, n in [(20, 3, 5), (50, 20, 3)]]
    params = {"convs": convs, "head": weight(rng, 50 * 7 * 7, 11)}
    return adam_step(loss, params, normal(rng, 24, 3, 30, 30), labels(rng, 11, 24))


@variety
def autoencoder(rng):
    def loss(params, x, key):
        mean, log_variance = jnp.split(jax.nn.elu(x @ params[0]) @ params[1], 2, -1)
        z = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
        logits = jax.nn.elu(z @ params[2]) @ params[3]
        divergence = (jnp.exp(log_variance) + mean**2 - log_variance).sum(-1) / 2
        return ((jnp.logaddexp(0, logits) - x * logits).sum(-1) + divergence).mean()

    params = [weight(rng, *shape) for shape in [(784, 300), (300, 40), (20, 300), (300, 784)]]
    return adam_step(loss, params, normal(rng, 100, 784, scale=0.3), KEY)


@variety
def gru(rng):
    def loss(params, xs):
        def cell(h, x):
            r, z = jnp.split(jax.nn.sigmoid(x @ params[0] + h @ params[1]), 2, -1)
            h = (1 - z) * h + z * jnp.tanh(x @ params[2] + (r * h) @ params[3])
            return h, h

        return jnp.mean((lax.scan(cell, jnp.zeros((24, 50)), xs[:-1])[1] @ params[4] - xs[1:]) ** 2)

    params = [weight(rng, *shape) for shape in [(13, 100), (50, 100), (13, 50), (50, 50), (50, 13)]]
    return adam_step(loss, params, normal(rng, 80, 24, 13))


@variety
def physics_informed(rng):
    def field(params, x):
        for w in params[:-1]:
            x = jnp.tanh(x @ w)
        return x @ params[-1]

    def loss(params, points):
        return jnp.mean(jax.vmap(lambda x: (jnp.trace(jax.hessian(field, 1)(params, x)) - jnp.sin(x[0])) ** 2)(points))

    return adam_step(loss, [weight(rng, 2, 40), weight(rng, 40, 40), normal(rng, 40)], normal(rng, 1500, 2))


@variety
def per_example_gradients(rng):
    def run(params, x, y):
        grads = jax.vmap(jax.grad(lambda p, x, y: (jnp.tanh(x @ p[0]) @ p[1] - y) ** 2), (None, 0, 0))(params, x, y)
        norms = jnp.sqrt(sum((g.reshape(len(x), -1) ** 2).sum(1) for g in grads))
        return [jnp.tensordot(1 / jnp.maximum(norms, 1), g, 1) for g in grads]

    return run, ([weight(rng, 100, 70), normal(rng, 70)], normal(rng, 200, 100), normal(rng, 200))


@variety
def wave_3d(rng):
    def step(_, state):
        u, previous = state
        around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in range(3))
        return 2 * u - previous + 0.1 * (around - 6 * u), u

    return lambda u: lax.fori_loop(0, 20, step, (u, u))[0], (normal(rng, 61, 67, 71),)


@variety
def life(rng):
    def step(_, board):
        padded = jnp.pad(board, 1, mode="wrap")
        count = sum(padded[i : i + 500, j : j + 500] for i in range(3) for j in range(3)) - board
        return ((count == 3) | (board.astype(bool) & (count == 2))).astype(np.uint8)

    return lambda board: lax.fori_loop(0, 30, step, board), (labels(rng, 2, 500, 500).astype(np.uint8),)


@variety
def lattice_boltzmann(rng):
    directions = np.array([(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)])
    weights = np.float32([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4)

    def step(_, f):
        density = f.sum(-1, keepdims=True)
        velocity = f @ directions.astype(np.float32) / density
        along = velocity @ directions.T.astype(np.float32)
        f += weights * density * (1 + 3 * along + 4.5 * along**2 - 1.5 * (velocity**2).sum(-1, keepdims=True)) - f
        return jnp.stack([jnp.roll(f[..., i], shift, (0, 1)) for i, shift in enumerate(directions.tolist())], -1)

    return lambda f: lax.fori_loop(0, 10, step, f), (weights + normal(rng, 200, 90, 9, scale=0.001),)


@variety
def gravity(rng):
    def run(x, mass):
        d = x[None] - x[:, None]
        return (d * (mass / (jnp.linalg.norm(d, axis=-1) ** 2 + 0.1) ** 1.5)[..., None]).sum(1)

    return run, (normal(rng, 901, 3), normal(rng, 901))


@variety
def sinkhorn(rng):
    def run(x, y):
        cost = ((x[:, None] - y) ** 2).sum(-1)

        def step(_, g):
            f = -jax.nn.logsumexp(g - cost, axis=1)
            return -jax.nn.logsumexp(f[:, None] - cost, axis=0)

        return lax.fori_loop(0, 15, step, jnp.zeros(len(y)))

    return run, (normal(rng, 600, 2), normal(rng, 450, 2))


@variety
def hidden_markov(rng):
    def likelihood(transitions, emissions):
        def step(alpha, emission):
            return jax.nn.logsumexp(alpha[:, None] + jax.nn.log_softmax(transitions), 0) + emission, None

        return jax.nn.logsumexp(lax.scan(step, jnp.zeros(20), emissions)[0])

    return jax.value_and_grad(likelihood), (normal(rng, 20, 20), normal(rng, 1000, 20))


@variety
def mixture(rng):
    def run(x, means, scales):
        weights = jax.nn.softmax(jax.scipy.stats.norm.logpdf(x[:, None], means, jnp.exp(scales)).sum(-1))
        means = weights.T @ x / weights.sum(0)[:, None]
        return means, jnp.einsum("nk,nkd->kd", weights, (x[:, None] - means) ** 2)

    return run, (normal(rng, 20_000, 6), normal(rng, 9, 6), normal(rng, 9, 6, scale=0.1))


@variety
def conjugate_gradient(rng):
    def run(b):
        def laplacian(u):
            padded = jnp.pad(u, 1)
            return 4.1 * u - padded[2:, 1:-1] - padded[:-2, 1:-1] - padded[1:-1, 2:] - padded[1:-1, :-2]

        return jax.scipy.sparse.linalg.cg(laplacian, b, tol=0, maxiter=40)[0]

    return run, (normal(rng, 250, 250),)


@variety
def mandelbrot(rng):
    def run(c):
        return lax.fori_loop(0, 12, lambda _, z: jnp.where(jnp.abs(z) < 2, z * z + c, 0.5 * z), c).real.mean(1)

    return run, ((normal(rng, 300, 400) + 1j * normal(rng, 300, 400)) * 0.2,)


@variety
def warp_image(rng):
    def run(image, flow):
        grid = jnp.mgrid[:240, :321] + flow
        warped = jax.vmap(lambda plane: jax.scipy.ndimage.map_coordinates(plane, list(grid), 1), -1, -1)(image)
        return jax.image.resize(warped, (120, 160, 3), "linear")

    return run, (normal(rng, 240, 321, 3), normal(rng, 2, 240, 321, scale=3))


@variety
def neighbours(rng):
    def run(queries, points):
        distances = (queries**2).sum(1)[:, None] - 2 * queries @ points.T + (points**2).sum(1)
        return lax.top_k(-distances, 5)[0]

    return run, (normal(rng, 300, 50), normal(rng, 7000, 50))


@variety
def interpolation(rng):
    def run(x, table):
        y = jnp.interp(x, jnp.linspace(-4, 4, len(table)), table)
        return y, jnp.histogram(x, 50, (-4.001, 4.001), weights=y)[0]

    return run, (normal(rng, 200_000), normal(rng, 300))


@variety
def recommender(rng):
    def loss(params, users, items, ratings):
        return jnp.mean(((params[0][users] * params[1][items]).sum(-1) - ratings) ** 2)

    batch = labels(rng, 6000, 4096), labels(rng, 3500, 4096), normal(rng, 4096)
    return adam_step(loss, [normal(rng, 6000, 24), normal(rng, 3500, 24)], *batch)


@variety
def state_space(rng):
    def run(a, b):
        return lax.associative_scan(lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), (jax.nn.sigmoid(a), b))[1]

    return run, (normal(rng, 1000, 96), normal(rng, 1000, 96))


@variety
def layout_changes(rng):
    def run(x):
        patches = x.reshape(10, 14, 16, 14, 16, 3).transpose(0, 1, 3, 2, 4, 5).reshape(10, 196, -1)
        return patches.swapaxes(1, 2), x.transpose(0, 3, 1, 2)[:, ::-1]

    return run, (normal(rng, 10, 224, 224, 3),)


@variety
def double_precision_statistics(rng):
    def run(x):
        z = (x - x.mean(0)) / x.std(0)
        return z.T @ z, (z**3).mean(0), jnp.log1p(jnp.abs(z)).max(1)

    return run, (rng.standard_normal((30_001, 37)),)
