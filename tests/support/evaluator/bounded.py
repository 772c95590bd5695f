"""Arrays whose elements are known up to a bound."""

import functools

import ml_dtypes
import numpy as np

# The error of a zero whose sign is open. It is below every number that is not flushed.
OPEN_SIGN = 1e-310
# Sums of those stay below this.
NEGLIGIBLE = 1e-300


class Bounded:
    """`value` has the element type of the graph's value, and `error` says for each element what a right result is:

    - 0: the same, down to the sign of a zero;
    - finite: a finite number at most that far away;
    - infinite: anything. The element is *unsettled*, as is a comparison of two numbers whose bounds overlap.

    `error` is None if it is 0 everywhere.
    """

    __slots__ = ("error", "value")

    def __init__(self, value, error=None):
        self.value, self.error = np.asarray(value), None
        if error is not None and (error := np.asarray(error, np.float64)).any():
            self.error = error if error.shape == self.value.shape else np.broadcast_to(error, self.value.shape)

    @property
    def shape(self):
        return self.value.shape

    @property
    def dtype(self):
        return self.value.dtype

    @property
    def errors(self):
        return np.zeros(self.shape) if self.error is None else self.error

    @property
    def wide(self):
        return self.value.astype(np.complex128 if self.dtype.kind == "c" else np.float64)

    def __getitem__(self, index):
        return moved(lambda x: x[index], self)

    def reshape(self, *shape):
        return moved(lambda x: x.reshape(*shape), self)

    def transpose(self, axes):
        return moved(lambda x: x.transpose(axes), self)

    def broadcast_to(self, shape):
        return self if self.shape == shape else moved(lambda x: np.broadcast_to(x, shape), self)

    def unsettled_where(self, mask):
        return Bounded(self.value, np.where(mask, np.inf, self.errors)) if np.any(mask) else self


def moved(function, *operands):
    """The result of a function that only moves elements."""
    value = function(*[x.value for x in operands])
    return Bounded(value, None if are_exact(operands) else function(*[x.errors for x in operands]))


def are_exact(operands):
    return all(x.error is None for x in operands)


def is_uncertain(*operands):
    """Where any of the operands has an error."""
    return functools.reduce(np.logical_or, [x.error > 0 for x in operands if x.error is not None], False)


def unsettled(like):
    """For one of the graph's values."""
    return Bounded(np.zeros(like.shape, like.dtype.numpy), np.inf)


@functools.cache
def is_float(dtype):
    return "float" in dtype.name


@functools.cache
def limits(dtype):
    """The spacing at 1, the least number that is not flushed to zero, and the greatest."""
    info = ml_dtypes.finfo(dtype)
    return float(info.eps), 2.0**-1022 if info.bits == 64 else 2.0**-126, float(info.max)


def rounded(x, dtype):
    x = np.asarray(x)
    return np.where(abs(x) < limits(dtype)[1], x * 0, x).astype(dtype)


def distance(x, y):
    """The error that lets `y` stand for `x`."""
    if not is_float(x.dtype):
        return np.where(x == y, 0.0, np.inf)
    x, y = x.astype(np.float64), y.astype(np.float64)
    apart = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0.0, np.fmin(abs(x - y) * (1 + 2.0**-50), np.inf))
    return np.where((x == 0) & (y == 0) & (np.signbit(x) != np.signbit(y)), OPEN_SIGN, apart)


def within(value, error):
    """Floats with an error. What is not sure to be finite, and is not exact either, is unsettled."""
    may_overflow = ~(abs(value) + np.asarray(error, np.float64) <= limits(value.dtype)[2])
    return Bounded(value, np.where(may_overflow & (error != 0), np.inf, error))


def ends(x):
    """The least and the greatest right values of floats."""
    if x.error is None:
        return [x.value]
    wide = x.wide
    return [np.where(x.error > 0, rounded(wide + step, x.dtype), x.value) for step in (-x.error, x.error)]


def rounded_within(centre, radius, dtype):
    """Any number within `radius` of `centre`, rounded. To a narrower type, most of them round alike."""
    if dtype.kind == "c":
        error = radius + limits(dtype)[0] * abs(centre) + 4 * limits(dtype)[1]
        return within(np.asarray(centre).astype(dtype), error)
    value = rounded(centre, dtype)
    if not np.any(radius):
        return Bounded(value)
    error = np.maximum(*[distance(value, rounded(centre + step, dtype)) for step in (-radius, radius)])
    return Bounded(value, np.where(radius == 0, 0, np.where(np.isfinite(centre + radius), error, np.inf)))
