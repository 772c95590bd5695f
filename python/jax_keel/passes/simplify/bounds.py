"""Bounds of integer values, and the rules that need them. They remove most of JAX's guards on indices."""

from __future__ import annotations

import math

from jax_keel.ir import ops
from jax_keel.ir.dtypes import BOOL, DType, Kind
from jax_keel.ir.graph import Op, Value
from jax_keel.ir.rewrite import Rules, rule

# The least and the greatest value, both included.
Range = tuple[int, int]

# How many ops back a bound is looked for. Index arithmetic is shallow, and the limit keeps the pass linear.
_DEPTH = 12
_ARITHMETIC = frozenset("add subtract multiply maximum minimum clamp and divide remainder shift_right_logical".split())


def limits(dtype: DType) -> Range:
    low = -(1 << dtype.bits - 1) if dtype.kind is Kind.SIGNED else 0
    return low, low + (1 << dtype.bits) - 1


class Ranges:
    def __init__(self) -> None:
        self._facts: dict[Value, Range] = {}
        self._found: dict[Value, Range] = {}

    def assume(self, parameter: Value, bounds: Range) -> bool:
        """Records what control flow knows of a region's parameter. Says whether that is news."""
        old = self._facts.get(parameter) or limits(parameter.dtype)
        new = max(old[0], bounds[0]), min(old[1], bounds[1])
        if new == old or new[0] > new[1]:
            return False
        self._facts[parameter] = new
        self._found.clear()
        return True

    def of(self, x: Value, depth: int = _DEPTH) -> Range:
        found = self._found.get(x) or self._facts.get(x)
        if found is None:
            low, high = found = limits(x.dtype)
            if not depth:
                return found
            derived = self._derive(x, depth - 1) if x.size else None
            # Beyond the type's limits the value may have wrapped.
            if derived is not None and low <= derived[0] and derived[1] <= high:
                found = derived
            self._found[x] = found
        return found

    def _derive(self, x: Value, depth: int) -> Range | None:
        op = x.producer
        name, operands = op.name, op.operands
        if name == "constant":
            return (int(op.value.min()), int(op.value.max())) if x.shape else (int(op.value),) * 2  # type: ignore[return-value]
        if name == "iota":
            return 0, x.shape[op.iota_dimension] - 1
        if name in _ARITHMETIC:
            return _arithmetic(name, *[self.of(operand, depth) for operand in operands])
        if name in STRIDED_VIEWS or name in ("dynamic_slice", "gather"):
            choices = operands[:1]
        elif name == "convert" and (operands[0].dtype.is_integer or operands[0].dtype is BOOL):
            choices = operands
        elif name in ("concatenate", "pad", "select"):
            choices = operands[name == "select" :]
        elif name == "reduce" and op.combiner in ("argmax", "argmin"):
            choices = operands[x.index :: 2]
        else:
            return None
        lows, highs = zip(*[self.of(choice, depth) for choice in choices], strict=True)
        return min(lows), max(highs)

    def rules(self) -> Rules:
        return (
            rule(ops.Compare)(self.decide_comparison)
            + rule(ops.Maximum, ops.Minimum, ops.Clamp)(self.drop_slack_bound)
            + rule(ops.ShiftRightLogical, ops.Divide, ops.Remainder)(self.divide_natural)
            + rule(ops.DynamicSlice)(self.slice_iota)
            + rule(ops.Add)(count_in_one_iota)
            + rule(ops.Convert)(narrow_index_arithmetic)
        )

    def decide_comparison(self, op: Op) -> Value | None:
        if not op.operands[0].dtype.is_integer:
            return None
        (a, b), (c, d) = map(self.of, op.operands)
        # What may hold between the operands.
        possible = {"L"} if a < d else set()
        possible |= {"G"} if b > c else set()
        possible |= {"E"} if a <= d and c <= b else set()
        accepted = {"LT": "L", "LE": "LE", "GT": "G", "GE": "GE", "EQ": "E", "NE": "LG"}[op.comparison_direction]
        if possible.isdisjoint(accepted) or possible.issubset(accepted):
            return ops.splat_like(possible.issubset(accepted), op.result)
        return None

    def drop_slack_bound(self, op: Op) -> Value | None:
        if not op.result.dtype.is_integer:
            return None
        bounds = [self.of(x) for x in op.operands]
        if isinstance(op, ops.Clamp):
            return op.operands[1] if bounds[0][1] <= bounds[1][0] and bounds[1][1] <= bounds[2][0] else None
        for lesser in (0, 1):
            if bounds[lesser][1] <= bounds[1 - lesser][0]:
                return op.operands[lesser if isinstance(op, ops.Minimum) else 1 - lesser]
        return None

    def divide_natural(self, op: Op) -> Value | None:
        """A small number has no quotient, and is its own remainder."""
        x, y = op.operands
        if not x.dtype.is_integer or x.dtype.bits < 8:
            return None
        (low, high), (least, _) = self.of(x), self.of(y)
        if low < 0 or least < 1 or high >= (1 << min(least, 64) if isinstance(op, ops.ShiftRightLogical) else least):
            return None
        return x if isinstance(op, ops.Remainder) else ops.splat_like(0, x)

    def slice_iota(self, op: Op) -> Value | None:
        """arange(n)[i] = i"""
        x = op.operands[0]
        if not isinstance(x.producer, ops.Iota) or not x.dtype.is_integer:
            return None
        axis = x.producer.iota_dimension
        start = op.operands[1 + axis]
        low, high = self.of(start)
        if op.slice_sizes[axis] > 1 or low < 0 or high >= x.shape[axis]:
            return None
        return ops.broadcast_in_dim(ops.convert(start, x.dtype), op.result.shape, ())


def _arithmetic(name: str, x: Range, y: Range, z: Range = (0, 0)) -> Range | None:
    (a, b), (c, d) = x, y
    match name:
        case "add":
            return a + c, b + d
        case "subtract":
            return a - d, b - c
        case "multiply":
            corners = a * c, a * d, b * c, b * d
            return min(corners), max(corners)
        case "maximum":
            return max(a, c), max(b, d)
        case "minimum":
            return min(a, c), min(b, d)
        case "clamp":
            return min(max(a, c), z[0]), min(max(b, d), z[1])
        case "and" if a >= 0 or c >= 0:
            return 0, min(high for low, high in (x, y) if low >= 0)
        case "divide" if a >= 0 and c > 0:
            return a // d, b // c
        case "remainder" if c > 0:
            return (0 if a >= 0 else 1 - d), d - 1
        case "shift_right_logical" if a >= 0 and c >= 0:
            return 0, b >> min(c, 64)
    return None


def narrow_index_arithmetic(op: Op) -> Value | None:
    """Sums and products of iotas can be truncated first. JAX counts its random numbers in 64 bits, and uses 32."""
    x, dtype = op.operands[0], op.result.dtype
    if not (x.dtype.is_integer and dtype.is_integer and 32 <= dtype.bits <= x.dtype.bits):
        return None
    if isinstance(x.producer, ops.Iota):
        fits = x.shape[x.producer.iota_dimension] <= limits(dtype)[1]
        return ops.iota(dtype, x.shape, x.producer.iota_dimension) if fits else None
    if not isinstance(x.producer, (ops.Add, ops.Multiply)):
        return None
    pending, budget = [x], 2 * _DEPTH
    while pending and (budget := budget - 1):
        term = pending.pop()
        if isinstance(term.producer, (ops.Add, ops.Multiply)):
            pending += term.producer.operands
        elif not isinstance(term.producer, ops.Iota) and ops.splat_value(term) is None:
            return None
    return ops.map(x.producer.name, *[ops.convert(term, dtype) for term in x.producer.operands]) if budget else None


def count_in_one_iota(op: Op) -> Value | None:
    """n * iota(0) + iota(1) = reshape(iota), so that a kernel of random numbers is one loop whatever their shape."""
    x = op.result
    if x.rank < 2 or not x.dtype.is_integer or x.dtype.bits != 32 or x.size > limits(x.dtype)[1]:
        return None
    steps, pending = [0] * x.rank, list(op.operands)
    for _ in range(2 * x.rank):
        if not pending:
            break
        term, factor = pending.pop().producer, 1
        if isinstance(term, ops.Add):
            pending += term.operands
            continue
        if isinstance(term, ops.Multiply):
            scale, counter = sorted(term.operands, key=lambda operand: isinstance(operand.producer, ops.Iota))
            term, factor = counter.producer, ops.splat_value(scale)
        if not isinstance(term, ops.Iota) or factor is None:
            return None
        steps[term.iota_dimension] += int(factor)
    if pending or any(n > 1 and steps[k] != math.prod(x.shape[k + 1 :]) for k, n in enumerate(x.shape)):
        return None
    return ops.reshape(ops.iota(x.dtype, (x.size,), 0), x.shape)
