"""LAPACK's LU, Cholesky and triangular solve, written out for small real matrices, with the same results' meaning."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jax_keel.codegen.families.registers.bank import Array, Bank
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import I32
from jax_keel.ir import ops
from jax_keel.ir.axes import Shape
from jax_keel.ir.graph import Op


class _Arithmetic:
    """Maps on rows and blocks of one matrix."""

    def __init__(self, bank: Bank, op: Op) -> None:
        self.bank, self.b, self.dtype = bank, bank.b, op.result.dtype

    def map(self, function: Callable[..., Reg], *operands: Array | Reg) -> Array:
        arrays = [self.bank.single(x) if isinstance(x, Reg) else np.asarray(x) for x in operands]
        if not all(array.size for array in arrays):
            return np.broadcast_arrays(*arrays)[0]
        return self.bank.map(lambda *values: [function(*values)], arrays, self.dtype)[0]

    def less_product(self, total: Array, x: Array, y: Array) -> Array:
        return self.map(lambda t, p, q: self.b.multiply_add(-p, q, t), total, x, y)

    def choose(self, condition: Reg, then: Array, otherwise: Array) -> Array:
        return self.map(self.b.select, condition, then, otherwise)


def _factor_lu(on: _Arithmetic, op: Op, a: Array) -> list[Array]:
    """With partial pivoting. Pivots count from 1, and the status is the first column whose pivot is zero."""
    b, bank, (rows, columns) = on.b, on.bank, a.shape
    pivots, zeros = [], []
    for j in range(min(rows, columns)):
        best, pivot = b.intrinsic("fabs", bank.number(a[j, j])), b.constant(I32, j + 1)
        wins: list[Reg] = []
        for i in range(j + 1, rows):
            size = b.intrinsic("fabs", bank.number(a[i, j]))
            wins.append(size > best)
            best, pivot = b.select(wins[-1], size, best), b.select(wins[-1], b.constant(I32, i + 1), pivot)
        first = a[j].copy()
        for i, is_better in enumerate(wins, j + 1):
            is_pivot = is_better if i == rows - 1 else pivot.eq(i + 1)
            a[j], a[i] = on.choose(is_better, a[i], a[j]), on.choose(is_pivot, first, a[i])
        pivots.append(bank.add(pivot))
        zeros.append(best.eq(0))
        divisor = b.select(zeros[-1], 1, bank.number(a[j, j]))
        a[j + 1 :, j] = on.map(Reg.__truediv__, a[j + 1 :, j], divisor)
        a[j + 1 :, j + 1 :] = on.less_product(a[j + 1 :, j + 1 :], a[j + 1 :, j : j + 1], a[j, j + 1 :])
    return [a, np.array(pivots), _first(bank, zeros)]


def _first(bank: Bank, failures: Sequence[Reg]) -> Array:
    status = bank.b.constant(I32, 0)
    for position in reversed(range(len(failures))):
        status = bank.b.select(failures[position], position + 1, status)
    return bank.single(status)


def _factor_cholesky(on: _Arithmetic, op: ops.FactorCholesky, a: Array) -> list[Array]:
    upper = a.T if op.lower else a
    failures = []
    for j in range(len(a)):
        for k in range(j):
            upper[j, j:] = on.less_product(upper[j, j:], upper[k, j], upper[k, j:])
        pivot = on.bank.number(upper[j, j])
        failures.append(~(pivot > 0))
        root = on.b.intrinsic("sqrt", pivot)
        upper[j, j] = on.bank.add(root)
        upper[j, j + 1 :] = on.map(Reg.__truediv__, upper[j, j + 1 :], root)
    has_failed = functools.reduce(Reg.__or__, failures)
    for j in range(len(a)):
        upper[j, j:] = on.map(lambda failed, x: on.b.select(failed, math.nan, x), has_failed, upper[j, j:])
        upper[j, :j] = on.bank.add(on.b.constant(root.type, 0))
    return [a, _first(on.bank, failures)]


def _solve_triangular(on: _Arithmetic, op: ops.TriangularSolve, a: Array, x: Array) -> list[Array]:
    # x a = b is a' x' = b', and an upper triangle is a lower one read backwards.
    rows = x if op.left_side else x.T
    flips = (op.transpose_a != "NO_TRANSPOSE") == op.left_side
    a = a.T if flips else a
    if op.lower == flips:
        a, rows = a[::-1, ::-1], rows[::-1]
    for j in range(len(a)):
        if not op.unit_diagonal:
            rows[j] = on.map(Reg.__truediv__, rows[j], a[j, j])
        rows[j + 1 :] = on.less_product(rows[j + 1 :], a[j + 1 :, j : j + 1], rows[j])
    return [x]


_ROUTINES: dict[type[Op], Callable[..., list[Array]]] = {
    ops.FactorLU: _factor_lu,
    ops.FactorCholesky: _factor_cholesky,
    ops.TriangularSolve: _solve_triangular,
}


def call(bank: Bank, op: ops.Elimination, operands: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
    on, results = _Arithmetic(bank, op), [np.empty(shape, int) for shape in shapes]
    for place in np.ndindex(operands[0].shape[:-2]):
        found = _ROUTINES[type(op)](on, op, *[x[place].copy() for x in operands])
        for result, array in zip(results, found, strict=True):
            result[place] = array
    return results
