import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_keel.passes.loops import one_pass
from support.graphs import graph_of, names
from support.stock import assert_same_bits


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    monkeypatch.setattr(one_pass, "LEAST_BYTES", 400_000)


def arguments(rows, columns, dtype="float32"):
    """Small whole numbers, so that every order of a sum is exact."""
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, shape).astype(jnp.dtype(dtype)) for shape in ((rows, columns), columns, rows)]


def regions(function, *arguments):
    return names(one_pass.share_passes(graph_of(function, *arguments)))["parallel"]


def gradient(x, w, y):
    errors = jnp.sign(x @ w) - y
    return errors @ x, errors, (errors * errors).sum(), errors.max()


SHARED = {
    "a gradient with its loss": (gradient, 2000, 60),
    "rows left over": (gradient, 2003, 60),
    "independent products": (lambda x, w, y: (x @ w, y @ x), 2000, 60),
    "blocks of columns": (lambda x, w, y: x @ jnp.sign(y @ x), 60, 2003),
    "a small table stored by columns": (lambda x, w, y: x @ jnp.sign(y @ x), 40, 2003),
    "a packed matrix": (lambda x, w, y: lax.fori_loop(0, 5, lambda _, w: jnp.sign(gradient(x, w, y)[0]), w), 9000, 12),
}


@pytest.mark.parametrize("name", SHARED)
def test_products_with_one_matrix_share_a_pass(name):
    function, *shape = SHARED[name]
    assert regions(function, *arguments(*shape)) == 1
    assert_same_bits(function, *arguments(*shape))


@pytest.mark.parametrize(
    ("function", "given"),
    [
        (lambda x, w, y: ((x @ w) - (x @ w).max()) @ x, (2000, 60)),
        (lambda x, w, y: (x @ w)[::-1] @ x, (2000, 60)),
        (lambda x, w, y: jnp.cumsum(x @ w) @ x, (2000, 60)),
        (lambda x, w, y: (x @ jnp.outer(w, w[:5])).T @ x, (2000, 60)),
        (gradient, (1000, 60)),
        (lambda x, w, y: x @ jnp.sign(y @ x), (130, 700)),
        (gradient, (4000, 60, "bfloat16")),
    ],
    ids=[
        "a fold between",
        "reversed rows",
        "a running sum",
        "many vectors",
        "in cache already",
        "too wide for a table",
        "narrow sums",
    ],
)
def test_other_products_stay_apart(function, given):
    assert regions(function, *arguments(*given)) == 0
