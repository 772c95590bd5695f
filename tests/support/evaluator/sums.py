"""Sums of floats, with a bound that holds for any order of the terms."""

import numpy as np

from support.evaluator.bounded import OPEN_SIGN, Bounded, are_exact, is_float, limits, rounded_within


def _denominator(x):
    """A power of two that makes all these numbers whole, or infinity."""
    if x.dtype.kind != "c":
        for scale in (1.0, 16.0, 256.0):
            if (np.rint(x * scale) == x * scale).all():
                return scale
    return np.inf


def bounded_sum(function, factors, terms, dtype, *, accumulator=None):
    """`function` sums elements of one array, or products of the elements of two, at most `terms` for each result.

    The sum is exact if the terms are multiples of a unit and all partial sums have room for it. Otherwise each step may
    round, which is the bound of Higham, "Accuracy and Stability of Numerical Algorithms", section 4.2.
    """
    if not is_float(dtype) and dtype.kind != "c":
        total = np.asarray(function(*[x.value.astype(np.int64) for x in factors])).astype(dtype)
        if are_exact(factors):
            return Bounded(total)
        marks = [[x.errors > 0 if x is marked else np.ones(x.shape) for x in factors] for marked in factors]
        return Bounded(total).unsettled_where(sum(function(*[x * 1.0 for x in mark]) for mark in marks) > 0)
    spacing, least, greatest = limits(np.dtype(accumulator or dtype))
    values = [x.wide for x in factors]
    finite = [np.where(np.isfinite(x), x, 1) for x in values]
    sizes = [abs(x) for x in finite]
    total, size, spread = np.asarray(function(*values)), function(*sizes), 0.0
    for position, x in enumerate(factors):
        if x.error is not None:
            others = [sizes[k] + np.fmin(y.errors, 1e150) for k, y in enumerate(factors)]
            others[position] = np.fmin(x.error, 1e150)
            spread = spread + function(*others)
            if (x.error >= 1e150).any():
                marks = [x.error >= 1e150 if k == position else np.ones(y.shape) for k, y in enumerate(factors)]
                spread = np.where(function(*[mark * 1.0 for mark in marks]) > 0, np.inf, spread)
    is_exact = (size * np.prod([_denominator(x) for x in finite]) <= 1 / spacing) & (spread < 1e-290)
    growth = np.expm1((terms + 2) * spacing * (4 if dtype.kind == "c" else 1))
    rounding = np.where(is_exact | (size + spread < 1e-290), 0, growth * (size + spread) + terms * least)
    radius = np.where(np.isfinite(total) | (dtype.kind == "c"), spread + rounding, np.where(spread > 0, np.inf, 0))
    return rounded_within(total, np.where(size + spread + rounding <= greatest, radius, np.inf), dtype)


def with_open_zeros(total, where=True):
    """A sum of zeros alone has a sign that depends on whether it starts from +0."""
    if not is_float(total.dtype):
        return total
    return Bounded(total.value, np.where((total.value == 0) & (total.errors == 0) & where, OPEN_SIGN, total.errors))
