"""The one comparison of arrays. It goes element by element, so a large value never excuses a small one."""

import jax
import jax.numpy as jnp
import numpy as np

# Against stock: room for another order of summation, not for a wrong kernel.
TOLERANCES = {"bfloat16": 2e-2, "float16": 2e-3, "float32": 2e-5, "float64": 1e-11}
_WIDEST = (np.float64, np.complex128, np.longdouble, np.clongdouble)


def tolerance_of(dtype):
    return TOLERANCES.get(jnp.finfo(dtype).dtype.name, 0.0) if jnp.issubdtype(dtype, np.inexact) else 0.0


def widened(x):
    """Inexact types in at least double precision."""
    if x.dtype.kind == "c":
        return x.astype(np.promote_types(x.dtype, np.complex128))
    return x if x.dtype == np.longdouble else x.astype(np.float64)


def identical(x, y):
    """Zeros must have the same sign. One NaN is as good as another."""
    if x.dtype.kind == "c" or y.dtype.kind == "c":
        return identical(x.real, y.real) & identical(x.imag, y.imag)
    if not jnp.issubdtype(x.dtype, np.floating):
        return x == y
    x, y = widened(x), widened(y)
    return ((x == y) & (np.signbit(x) == np.signbit(y))) | (np.isnan(x) & np.isnan(y))


def mismatches(found, expected, error=0.0):
    """`error` bounds each element's distance. Where it is 0 the two must be identical, and where infinite all goes."""
    with np.errstate(all="ignore"):
        agrees = identical(found, expected)
        if not agrees.all() and np.any(error):
            x, y = widened(found), widened(expected)
            is_near = (abs(x - y) <= error) | (np.isnan(x) & np.isnan(y))
            agrees = agrees | (is_near & (error > 0)) | (error == np.inf)
    return ~agrees


def _relative_error(expected, tolerance):
    """A sum that cancels is as uncertain as its terms, for whose size the median of the results stands in."""
    with np.errstate(invalid="ignore"):
        sizes = np.nan_to_num(abs(widened(expected)), posinf=0)
    return tolerance * (sizes + np.median(sizes[sizes > 0])) if sizes.any() else np.finfo(np.float64).tiny


def assert_agrees(found, expected, *, error=0.0, tolerance=0.0, label="result"):
    """Two arrays, or trees of them, have equal types, equal shapes and identical elements.

    `error` allows each element an absolute distance, and may be an array. `tolerance` allows a float one relative to
    its expected size plus the median size. With either, `expected` may be in double precision or wider.
    """
    found, expected = jax.tree.leaves(found), jax.tree.leaves(expected)
    assert len(found) == len(expected), f"{label}: {len(found)} arrays, but {len(expected)} are expected"
    for position, (x, y) in enumerate(zip(map(np.asarray, found), map(np.asarray, expected))):
        name = f"{label} {position}" if len(found) > 1 else label
        assert x.shape == y.shape, f"{name} has the shape {x.shape}, not {y.shape}"
        is_reference = (tolerance or np.any(error)) and y.dtype in _WIDEST
        assert x.dtype == y.dtype or is_reference, f"{name} has the type {x.dtype}, not {y.dtype}"
        is_relative = tolerance and jnp.issubdtype(x.dtype, np.inexact)
        allowed = np.broadcast_to(error + _relative_error(y, tolerance) if is_relative else error, x.shape)
        wrong = np.argwhere(mismatches(x, y, allowed))
        lines = [f"  at {at.tolist()}: {x[*at]!s}, not {y[*at]!s} within {allowed[*at]:.3g}" for at in wrong[:4]]
        assert not lines, "\n".join([f"{name}, {x.dtype}{list(x.shape)}, differs in {len(wrong)} elements", *lines])
