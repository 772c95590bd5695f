"""Libraries built on JAX, used as their manuals show, give on Keel what they give on stock XLA:CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_keel

rng = np.random.default_rng(0)
IMAGES, LABELS = rng.standard_normal((8, 6, 6, 2), np.float32), rng.integers(3, size=8, dtype=np.int32)


def run_on(platform, function):
    device = jax.devices(platform)[0]
    with jax_keel.options(fallback="error"), jax.default_device(device):
        results = jax.tree.leaves(function())
    assert results and all(result.devices() == {device} for result in results)
    return [np.asarray(result) for result in results]


def assert_same_on_both(function, tolerance=1e-4):
    for found, expected in zip(run_on("keel", function), run_on("cpu", function), strict=True):
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def test_flax_linen_trains_a_convolutional_net_with_optax():
    nn, optax = pytest.importorskip("flax.linen"), pytest.importorskip("optax")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=False)(nn.Conv(4, (3, 3), use_bias=False)(x))
            x = nn.Dropout(0.2, deterministic=False)(nn.max_pool(nn.relu(x), (2, 2), (2, 2)))
            return nn.Dense(3)(x.reshape(len(x), -1))

    net, optimiser = (
        Net(),
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(1e-2, 9))),
    )

    @jax.jit
    def step(variables, state, key):
        def loss(params):
            logits, updated = net.apply(variables | {"params": params}, IMAGES, rngs=key, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean(), updated

        gradients, updated = jax.grad(loss, has_aux=True)(variables["params"])
        updates, state = optimiser.update(gradients, state, variables["params"])
        return updated | {"params": optax.apply_updates(variables["params"], updates)}, state

    def train():
        variables = jax.jit(net.init)(jax.random.key(0), IMAGES)
        state = optimiser.init(variables["params"])
        for number in range(3):
            variables, state = step(variables, state, {"dropout": jax.random.key(number)})
        return variables

    assert_same_on_both(train)


def test_flax_nnx_trains_attention():
    # Flax uses private names of JAX, and cannot be imported after a release that moves them.
    nnx, optax = pytest.importorskip("flax.nnx", exc_type=ImportError), pytest.importorskip("optax")
    tokens = rng.integers(11, size=(2, 7), dtype=np.int32)

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.norm = nnx.Embed(11, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)

        def __call__(self, tokens):
            x = self.embed(tokens)
            return self.embed.attend(x + self.attention(self.norm(x), mask=nnx.make_causal_mask(tokens)))

    @nnx.jit
    def step(net, optimiser):
        def loss(net):
            return optax.softmax_cross_entropy_with_integer_labels(net(tokens[:, :-1]), tokens[:, 1:]).mean()

        value, gradients = nnx.value_and_grad(loss)(net)
        optimiser.update(net, gradients)
        return value

    def train():
        net = Net(nnx.Rngs(0))
        optimiser = nnx.Optimizer(net, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        return [step(net, optimiser) for _ in range(3)]

    assert_same_on_both(train)


def test_equinox_differentiates_a_recurrent_net_and_reports_errors():
    eqx = pytest.importorskip("equinox")

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def loss(cell, xs):
        xs = eqx.error_if(xs, jnp.isnan(xs).any(), "a NaN in the inputs")
        return jax.lax.scan(lambda state, x: (cell(x, state), None), jnp.zeros(5), xs)[0].sum()

    def run(xs):
        return loss(eqx.nn.GRUCell(2, 5, key=jax.random.key(0)), jnp.asarray(xs))

    assert_same_on_both(lambda: run(IMAGES[0, 0]))
    with pytest.raises(Exception, match="a NaN in the inputs"):
        run_on("keel", lambda: run(IMAGES[0, 0] * np.nan))


def test_numpyro_nuts_finds_a_known_posterior():
    numpyro = pytest.importorskip("numpyro")
    x = rng.standard_normal((40, 2), np.float32)
    y = x @ np.float32([1, -2]) + rng.standard_normal(40, np.float32)

    def model():
        weights = numpyro.sample("weights", numpyro.distributions.Normal(0, 1).expand([2]).to_event())
        numpyro.sample("y", numpyro.distributions.Normal(x @ weights, 1), obs=y)

    def sample():
        chain = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=300, num_samples=2000, progress_bar=False)
        chain.run(jax.random.key(0))
        return chain.get_samples()

    (samples,) = run_on("keel", sample)
    covariance = np.linalg.inv(x.T @ x + np.eye(2))
    np.testing.assert_allclose(samples.mean(0), covariance @ x.T @ y, atol=0.02)
    np.testing.assert_allclose(samples.std(0), np.sqrt(np.diag(covariance)), rtol=0.1)


def test_diffrax_solves_a_stiff_system_and_its_gradient():
    diffrax = pytest.importorskip("diffrax")

    def robertson(_, y, rates):
        first, second, third = rates * jnp.stack([y[0], y[1] ** 2, y[1] * y[2]])
        return jnp.stack([third - first, first - second - third, second])

    @jax.jit
    @jax.value_and_grad
    def remaining(log_rates):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(robertson),
            diffrax.Kvaerno5(),
            t0=0.0,
            t1=40.0,
            dt0=1e-4,
            y0=jnp.array([1.0, 0.0, 0.0]),
            args=jnp.exp(log_rates),
            stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-10),
        )
        return solution.ys[0, 0]

    with jax.enable_x64():
        value, gradient = run_on("keel", lambda: remaining(np.log([0.04, 3e7, 1e4])))
    # From SciPy's LSODA, and central differences of it.
    np.testing.assert_allclose(value, 0.7158270687, rtol=1e-6)
    np.testing.assert_allclose(gradient, [-0.16990235, -0.06865065, 0.13730808], rtol=1e-4)
