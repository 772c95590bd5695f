"""Bounds of integer values."""

from __future__ import annotations

from collections.abc import Callable

from jax_keel.ir import ops
from jax_keel.ir.dtypes import BOOL, DType, Kind
from jax_keel.ir.graph import Op, Value

# The least and the greatest value, both included.
Range = tuple[int, int]

# How many ops back a bound is looked for. Index arithmetic is shallow, and the limit keeps the pass linear.
_DEPTH = 12
# The bounds of f(x, y), for x in [a, b] and y in [c, d], or None.
_BINARY: dict[type[Op], Callable[[int, int, int, int], Range | None]] = {
    ops.Add: lambda a, b, c, d: (a + c, b + d),
    ops.Subtract: lambda a, b, c, d: (a - d, b - c),
    ops.Multiply: lambda a, b, c, d: (min(corners := (a * c, a * d, b * c, b * d)), max(corners)),
    ops.Maximum: lambda a, b, c, d: (max(a, c), max(b, d)),
    ops.Minimum: lambda a, b, c, d: (min(a, c), min(b, d)),
    ops.And: lambda a, b, c, d: None if a < 0 and c < 0 else (0, d if a < 0 else b if c < 0 else min(b, d)),
    ops.Divide: lambda a, b, c, d: (a // d, b // c) if a >= 0 and c > 0 else None,
    ops.Remainder: lambda a, b, c, d: (0 if a >= 0 else 1 - d, d - 1) if c > 0 else None,
    ops.ShiftRightLogical: lambda a, b, c, d: (0, b >> min(c, 64)) if a >= 0 and c >= 0 else None,
}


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
        match op:
            case ops.Constant():
                return (int(op.value.min()), int(op.value.max())) if x.shape else (int(op.value), int(op.value))
            case ops.Iota():
                return 0, x.shape[op.iota_dimension] - 1
            case ops.View():
                choices = op.arrays
            case ops.Convert() if op.operand.dtype.is_integer or op.operand.dtype is BOOL:
                choices = op.operands
            case ops.Select():
                choices = op.operands[1:]
            case ops.Reduce(combiner="argmax" | "argmin"):
                choices = op.operands[x.index :: 2]
            case ops.Clamp():
                (a, b), (c, d), (e, f) = (self.of(operand, depth) for operand in op.operands)
                return min(max(a, c), e), min(max(b, d), f)
            case _ if type(op) in _BINARY:
                return _BINARY[type(op)](*self.of(op.operands[0], depth), *self.of(op.operands[1], depth))
            case _:
                return None
        lows, highs = zip(*[self.of(choice, depth) for choice in choices], strict=True)
        return min(lows), max(highs)
