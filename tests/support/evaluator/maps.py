"""Ops that compute each element from the same element of their operands."""

import functools
import itertools

import numpy as np
import scipy.special

from support.evaluator.bounded import (
    NEGLIGIBLE,
    OPEN_SIGN,
    Bounded,
    are_exact,
    distance,
    ends,
    is_float,
    is_uncertain,
    limits,
    moved,
    rounded,
    rounded_within,
    within,
)
from support.evaluator.table import meaning

# docs/numerics.md promises 4 units in the last place, and NumPy's own functions may be off by one more.
ULPS = 5


def _unsigned(x):
    return x.view(f"u{x.itemsize}")


def _signed(x):
    return x.view(f"i{x.itemsize}")


def _quotient(x, y):
    divisor = np.where(y == 0, np.ones_like(y), y)
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, divisor)) // divisor)


def _integer_power(x, y):
    power = np.power(x, np.where(y < 0, y & 1, y))
    return np.where((y < 0) & (abs(x) != 1), np.zeros_like(power), power)


def _shifted(function, x, count):
    count = _unsigned(count)
    return np.where(count < 8 * x.itemsize, function(_unsigned(x), count), 0)


def _leading_zeros(x):
    bits = _unsigned(x)
    return sum((bits >> shift == 0).astype(int) for shift in range(8 * x.itemsize))


_OF_INTEGERS = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "count_leading_zeros": _leading_zeros,
    "divide": _quotient,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply": np.multiply,
    "negate": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "popcnt": lambda x: np.bitwise_count(_unsigned(x)),
    "power": _integer_power,
    "remainder": lambda x, y: np.where(y == 0, x, np.fmod(x, y)),
    "shift_left": functools.partial(_shifted, np.left_shift),
    "shift_right_arithmetic": lambda x, n: _signed(x) >> _signed(np.asarray(_unsigned(n).clip(0, 8 * x.itemsize - 1))),
    "shift_right_logical": functools.partial(_shifted, np.right_shift),
    "sign": np.sign,
    "subtract": np.subtract,
    "xor": np.bitwise_xor,
}
_CORRECTLY_ROUNDED = {
    "ceil": np.ceil,
    "divide": np.divide,
    "floor": np.floor,
    "maximum": lambda x, y: np.where((x == y) & np.signbit(y), x, np.where(x == y, y, np.maximum(x, y))),
    "minimum": lambda x, y: np.where((x == y) & np.signbit(x), x, np.where(x == y, y, np.minimum(x, y))),
    "remainder": np.fmod,
    "round_nearest_afz": lambda x: np.where(abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x)),
    "round_nearest_even": np.rint,
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "sqrt": np.sqrt,
}
_APPROXIMATED = {
    "atan2": np.arctan2,
    "cbrt": np.cbrt,
    "cosine": np.cos,
    "digamma": scipy.special.digamma,
    "erf": scipy.special.erf,
    "erf_inv": lambda x: np.copysign(scipy.special.erfinv(x), x),
    "exp2": np.exp2,
    "exponential": np.exp,
    "exponential_minus_one": np.expm1,
    "lgamma": scipy.special.gammaln,
    "log": np.log,
    "log2": np.log2,
    "log_plus_one": np.log1p,
    "logistic": scipy.special.expit,
    # Given one exponent for all, NumPy would take a square root for 0.5, which differs at -0 and at -inf.
    "power": lambda x, y: np.where((y == 0.5) & ((x == 0) | np.isinf(x)), abs(x), np.power(x, y)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sine": np.sin,
    "tan": np.tan,
    "tanh": np.tanh,
}
# Where the function of real numbers does not carry over. Complex numbers are ordered by their real parts first.
_OF_COMPLEX_NUMBERS = {
    "atan2": lambda y, x: -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y)),
    "cbrt": lambda z: z ** (1 / 3),
    "logistic": lambda z: 1 / (1 + np.exp(-z)),
    "maximum": np.maximum,
    "minimum": np.minimum,
}
_OF_BOOLEANS = {"sign": np.copy, "subtract": np.not_equal}


def _may_change_sign(x):
    return (x.errors > 0) & (x.errors >= abs(x.wide))


def _open(mask):
    return np.where(mask, np.inf, 0)


# The other functions are monotonic in each operand. These add what the ends of the operands' ranges do not show.
_BETWEEN_THE_ENDS = {
    "atan2": lambda y, x: _open(_may_change_sign(y) | _may_change_sign(x)),
    "cosine": lambda x: x.errors**2 / 2,
    "digamma": lambda x: _open(is_uncertain(x)),
    "divide": lambda x, y: _open(_may_change_sign(y)),
    "lgamma": lambda x: _open(is_uncertain(x)),
    "power": lambda x, y: _open(_may_change_sign(x) | (np.signbit(x.wide) & is_uncertain(y))),
    "remainder": lambda x, y: _open(is_uncertain(x, y)),
    "sine": lambda x: x.errors**2 / 2,
    "tan": lambda x: _open(is_uncertain(x)),
}


def _by_ends(function, operands, finish, slack=0.0):
    """A monotonic function is at its extremes where its operands are. `slack` is its own relative error."""
    value = finish(function(*[x.wide for x in operands]))
    if are_exact(operands) and not slack:
        return Bounded(value)
    error = sum(_open(x.error == np.inf) for x in operands if x.error is not None)
    for corner in itertools.product(*map(ends, operands)):
        found = function(*[x.astype(np.float64) for x in corner])
        for factor in (1 - slack, 1 + slack) if slack else (1,):
            error = np.maximum(error, distance(value, finish(found * factor)))
    return Bounded(value, error)


def _add(function, x, y):
    """Where a term is uncertain so is the rounding, since the sum may be part of an FMA or of a longer one."""
    value = rounded(function(x.wide, y.wide), x.dtype)
    if are_exact((x, y)):
        return Bounded(value)
    (spacing, least, _), error, size = limits(x.dtype), x.errors + y.errors, abs(value.astype(np.float64))
    error = np.where(error > NEGLIGIBLE, error + spacing * (size + error) + least, np.where(size == 0, error, 0))
    stays = ~(np.isfinite(x.value) & np.isfinite(y.value)) & (x.errors + y.errors < np.inf)
    return within(value, np.where(stays, 0, error))


def _multiply(x, y):
    """A float32 or float64 product need not be rounded, since it may become part of an FMA."""
    (spacing, least, _), left, right = limits(x.dtype), x.wide, y.wide
    product = left * right
    value = rounded(product, x.dtype)
    is_finite, error = np.isfinite(left) & np.isfinite(right), 0.0
    if x.dtype.itemsize >= 4:
        is_rounded = value != product
        if x.dtype.itemsize == 8:
            is_rounded = (left.astype(np.float32) != left) | (right.astype(np.float32) != right)
            is_rounded &= (left != 0) & (right != 0)
        error = np.where(is_rounded & is_finite, spacing * abs(product) + least, 0)
    if not are_exact((x, y)):
        spread = abs(left) * y.errors + abs(right) * x.errors + x.errors * y.errors
        inexact = spread + spacing * (abs(product) + spread) + max(least, 2.0**-24 * (x.dtype == np.float16))
        is_zero = (product == 0) & (spread <= NEGLIGIBLE)
        error = np.where(is_uncertain(x, y), np.where(is_zero, OPEN_SIGN, inexact), error)
    return within(value, error)


def _of_floats(name, *operands):
    x = operands[0]
    if name in ("abs", "negate"):
        return Bounded(_OF_INTEGERS[name](x.value), x.error)
    if name in ("add", "subtract"):
        return _add(_OF_INTEGERS[name], *operands)
    if name == "multiply":
        return _multiply(*operands)
    if name == "next_after":
        # What later ops make of a denormal is open.
        value = np.nextafter(x.value, operands[1].value)
        return Bounded(value, _open(is_uncertain(*operands) | (abs(value) < limits(x.dtype)[1])))
    # Narrow floats are computed in float32.
    slack = ULPS * min(limits(x.dtype)[0], 2.0**-23) if name in _APPROXIMATED else 0.0
    function = _APPROXIMATED.get(name) or _CORRECTLY_ROUNDED[name]
    found = _by_ends(function, operands, lambda result: rounded(result, x.dtype), slack)
    if name in ("lgamma", "digamma"):
        # Near their zeros, and for negative numbers, only the absolute error is small.
        found = within(found.value, found.errors * 2 + np.where(x.wide > 0, slack, np.inf))
    if name in _BETWEEN_THE_ENDS and not are_exact(operands):
        return within(found.value, found.errors + _BETWEEN_THE_ENDS[name](*operands))
    return found


def _of_complex_numbers(name, *operands):
    """The error is a distance in the plane. What is not finite is left unsettled."""
    x, y = operands[0], operands[-1]
    if name == "negate":
        return Bounded(-x.value, x.error)
    function = (_OF_INTEGERS | _CORRECTLY_ROUNDED | _APPROXIMATED | _OF_COMPLEX_NUMBERS)[name]
    centre = function(*[z.wide for z in operands])
    if name in ("add", "subtract", "abs"):
        error = sum(z.errors for z in operands)
    elif name == "multiply":
        error = abs(x.wide) * y.errors + abs(y.wide) * x.errors + x.errors * y.errors
    else:
        error = _open(is_uncertain(*operands) | (name not in ("divide", "exponential")))
    error = error + 2 * ULPS * limits(x.dtype)[0] * abs(centre)
    return rounded_within(centre, error, x.value.real.dtype if name == "abs" else x.dtype)


def arithmetic(name, *operands):
    dtype = operands[0].dtype
    if is_float(dtype):
        return _of_floats(name, *operands)
    if dtype.kind == "c":
        return _of_complex_numbers(name, *operands)
    function = _OF_BOOLEANS[name] if dtype.kind == "b" and name in _OF_BOOLEANS else _OF_INTEGERS[name]
    value = np.asarray(function(*[x.value for x in operands])).astype(dtype, copy=False)
    if are_exact(operands):
        return Bounded(value)
    is_open = is_uncertain(*operands)
    if name in ("and", "or"):
        decisive = np.zeros((), dtype) if name == "and" else ~np.zeros((), dtype)
        for x in operands:
            is_open = is_open & ((x.value != decisive) | (x.errors > 0))
    return Bounded(value, _open(is_open))


@meaning("next_after", *_OF_INTEGERS, *_CORRECTLY_ROUNDED, *_APPROXIMATED, elementwise=True)
def _arithmetic(op, *operands):
    return arithmetic(op.name, *operands)


@meaning("fma", elementwise=True)
def _fma(op, x, y, z):
    if is_float(x.dtype) and x.dtype.itemsize < 4:
        return convert(_fma(op, *[convert(term, np.dtype(np.float32)) for term in (x, y, z)]), x.dtype)
    return arithmetic("add", arithmetic("multiply", x, y), z)


@meaning("clamp", elementwise=True)
def _clamp(op, low, x, high):
    return arithmetic("minimum", arithmetic("maximum", x, low), high)


def select(predicate, x, y):
    chosen = moved(lambda a, b: np.where(predicate.value, a, b), x, y)
    if predicate.error is None:
        return chosen
    either = distance(x.value, y.value) + np.maximum(x.errors, y.errors)
    return Bounded(chosen.value, np.where(predicate.error > 0, either, chosen.errors))


@meaning("select", elementwise=True)
def _select(op, predicate, x, y):
    return select(predicate, x, y)


def total_order(x):
    """Integers that are ordered as the floats are, from -NaN through -0 and +0 to NaN."""
    bits = _signed(np.asarray(x))
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


_RELATIONS = dict(EQ=np.equal, NE=np.not_equal, LT=np.less, LE=np.less_equal, GT=np.greater, GE=np.greater_equal)


@meaning("compare", elementwise=True)
def _compare(op, x, y):
    is_total = op.compare_type == "TOTALORDER" and is_float(x.dtype)
    value = _RELATIONS[op.comparison_direction](*[total_order(z.value) if is_total else z.value for z in (x, y)])
    if are_exact((x, y)):
        return Bounded(value)
    error = x.errors + y.errors
    overlaps = (abs(x.wide - y.wide) <= error) & (error > (0 if is_total else NEGLIGIBLE)) & (x is not y)
    return Bounded(value, _open(overlaps | (error == np.inf)))


@meaning("is_finite", elementwise=True)
def _is_finite(op, x):
    return Bounded(np.isfinite(x.value), _open(x.errors == np.inf))


def _saturated(x, dtype):
    info, x = np.iinfo(dtype), np.trunc(np.nan_to_num(x))
    inside = np.where((x > info.min) & (x < info.max), x, 0).astype(dtype)
    return np.where(x >= info.max, dtype.type(info.max), np.where(x <= info.min, dtype.type(info.min), inside))


def convert(x, dtype):
    if x.dtype == dtype:
        return x
    if dtype.kind == "c":
        if x.dtype.kind == "c":
            return rounded_within(x.wide, x.errors, dtype)
        real = convert(x, np.zeros((), dtype).real.dtype)
        return Bounded(real.value.astype(dtype), real.error)
    if x.dtype.kind == "c":
        return convert(Bounded(x.value.real, x.error), dtype)
    if not is_float(x.dtype):
        value = x.value.astype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else x.value
        return Bounded(value.astype(dtype), x.error)
    if dtype.kind == "b":
        return Bounded(x.value != 0, None if x.error is None else _open(_may_change_sign(x) | (x.error == np.inf)))
    return _by_ends(lambda wide: wide, [x], lambda wide: (rounded if is_float(dtype) else _saturated)(wide, dtype))


@meaning("convert", elementwise=True)
def _convert(op, x):
    return convert(x, op.results[0].dtype.numpy)


def reinterpret(x, dtype):
    """The bytes of `x` as a flat array of another type. The bits of a NaN are open, and a subnormal may be flushed."""
    value = np.ascontiguousarray(x.value).reshape(-1).view(dtype)
    if dtype == x.dtype:
        return x.reshape(-1)
    is_open = x.errors > 0 if x.dtype.kind in "biu" else (x.errors > 0) | np.isnan(x.value)
    error = _open(np.repeat(is_open.reshape(-1), x.dtype.itemsize).reshape(-1, dtype.itemsize).any(1))
    if is_float(dtype):
        error = np.where((value != 0) & (abs(value.astype(np.float64)) < limits(dtype)[1]), np.inf, error)
    return Bounded(value, error)


@meaning("bitcast_convert", elementwise=True)
def _bitcast(op, x):
    result = op.results[0]
    return reinterpret(x, result.dtype.numpy).reshape(x.shape if result.shape == op.operands[0].shape else result.shape)


@meaning("reduce_precision", elementwise=True)
def _reduce_precision(op, x):
    def function(wide):
        fraction, exponent = np.frexp(wide)
        near = np.ldexp(np.rint(np.ldexp(fraction, op.mantissa_bits + 1)), exponent - op.mantissa_bits - 1)
        largest = 2 ** (op.exponent_bits - 1)
        near = np.where(abs(near) >= np.ldexp(1.0, largest), near * np.inf, near)
        return np.where(abs(near) < np.ldexp(1.0, 2 - largest), near * 0, near)

    return _by_ends(function, [x], lambda wide: rounded(wide, x.dtype))


@meaning("real", "imag", elementwise=True)
def _part(op, x):
    return Bounded(x.value.real if op.name == "real" else x.value.imag, x.error)


@meaning("complex", elementwise=True)
def _complex(op, x, y):
    value = np.empty(np.broadcast_shapes(x.shape, y.shape), op.results[0].dtype.numpy)
    value.real, value.imag = x.value, y.value
    return within(value, x.errors + y.errors)


@meaning("threefry2x32", elementwise=True)
def threefry(op, *operands):
    """Twenty rounds, as in Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""
    first, second, x, y = (z.value for z in operands)
    keys = first, second, first ^ second ^ np.uint32(0x1BD11BDA)
    x, y = x + first, y + second
    for step, rotation in enumerate(itertools.islice(itertools.cycle((13, 15, 26, 6, 17, 29, 16, 24)), 20), 1):
        x = x + y
        y = x ^ (y << rotation | y >> 32 - rotation)
        if step % 4 == 0:
            x, y = x + keys[step // 4 % 3], y + keys[(step // 4 + 1) % 3] + np.uint32(step // 4)
    return [Bounded(word, _open(is_uncertain(*operands))) for word in (x, y)]
