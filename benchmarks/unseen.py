"""Programs on libraries that Keel was not tuned for. A suite for speed.py; see requirements-libraries.txt."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

WORKLOADS: dict[str, Callable] = {}


def workload(group: str) -> Callable:
    def register(build: Callable) -> Callable:
        def configured(rng):
            jax.config.update("jax_enable_x64", True)
            return build(rng)

        return WORKLOADS.setdefault(f"{group}/{build.__name__}", configured)

    return register


@workload("ott")
def sinkhorn(rng):
    from ott.geometry import pointcloud
    from ott.solvers import linear

    def run(x, y):
        return linear.solve(pointcloud.PointCloud(x, y, epsilon=0.1), min_iterations=30, max_iterations=30).reg_ot_cost

    return run, (rng.random((400, 3)), rng.random((500, 3)))


@workload("tinygp")
def quasiseparable_gradient(rng):
    from tinygp import GaussianProcess, kernels

    def likelihood(p, t, y):
        kernel = kernels.quasisep.Matern52(p[0]) + kernels.quasisep.Celerite(p[1], 0.1, p[2], 1.0)
        return GaussianProcess(kernel, t, diag=0.1, assume_sorted=True).log_probability(y)

    times = np.sort(rng.uniform(0, 500, 5000))
    return jax.value_and_grad(likelihood), (np.array([2.0, 1.1, 0.7]), times, rng.standard_normal(5000))


@workload("interpax")
def cubic_surface(rng):
    import interpax

    def run(values, points):
        grid = jnp.linspace(0, 1, 100)
        return interpax.interp2d(*points, grid, grid, values, method="cubic2")

    return run, (rng.standard_normal((100, 100)), rng.random((2, 50_000)))


@workload("quadax")
def adaptive_integrals(rng):
    import quadax

    def integral(k):
        return quadax.quadgk(lambda x: jnp.exp(-x) * jnp.cos(k * x), jnp.array([0.0, 10.0]))[0]

    return jax.vmap(integral), (rng.uniform(1, 10, 256),)


@workload("e3nn")
def tensor_product_gradient(rng):
    import e3nn_jax as e3nn

    def energy(positions, features):
        directions = e3nn.spherical_harmonics("0e + 1o + 2e", positions, normalize=True)
        product = e3nn.tensor_product(e3nn.IrrepsArray("8x0e + 8x1o + 4x2e", features), directions)
        return jnp.sum(jnp.tanh(product.array))

    return jax.grad(energy, (0, 1)), (rng.standard_normal((2000, 3)), rng.standard_normal((2000, 52)))


@workload("jaxopt")
def lasso(rng):
    import jaxopt

    def run(x, y):
        solver = jaxopt.ProximalGradient(jaxopt.objective.least_squares, jaxopt.prox.prox_lasso, maxiter=50, tol=0)
        return solver.run(jnp.zeros(x.shape[1]), 0.01, (x, y)).params

    return run, (rng.standard_normal((1000, 300)), rng.standard_normal(1000))
