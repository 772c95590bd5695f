"""LAPACK's LU, Cholesky and triangular solve, written out for small real matrices, with the same results' meaning."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from jax_keel.codegen.families.registers.bank import Array, Bank
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import I32
from jax_keel.ir import dtypes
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


def _factor_cholesky(on: _Arithmetic, op: Op, a: Array) -> list[Array]:
    """The other triangle is left alone. The status is the first column whose pivot is not positive."""
    upper = a.T if chr(op.backend_config["uplo"]) == "L" else a
    failures = []
    for j in range(len(a)):
        for k in range(j):
            upper[j, j:] = on.less_product(upper[j, j:], upper[k, j], upper[k, j:])
        pivot = on.bank.number(upper[j, j])
        failures.append(~(pivot > 0))
        root = on.b.intrinsic("sqrt", pivot)
        upper[j, j] = on.bank.add(root)
        upper[j, j + 1 :] = on.map(Reg.__truediv__, upper[j, j + 1 :], root)
    return [a, _first(on.bank, failures)]


def _solve_triangular(on: _Arithmetic, op: Op, a: Array, x: Array) -> list[Array]:
    side, triangle, transposed, diagonal = (chr(op.backend_config[key]) for key in ("side", "uplo", "trans_x", "diag"))
    # x a = b is a' x' = b', and an upper triangle is a lower one read backwards.
    rows = x if side == "L" else x.T
    flips = (transposed != "N") != (side == "R")
    a = a.T if flips else a
    if (triangle == "U") != flips:
        a, rows = a[::-1, ::-1], rows[::-1]
    for j in range(len(a)):
        if diagonal == "N":
            rows[j] = on.map(Reg.__truediv__, rows[j], a[j, j])
        rows[j + 1 :] = on.less_product(rows[j + 1 :], a[j + 1 :, j : j + 1], rows[j])
    return [x]


_ROUTINES: dict[str, Callable[..., list[Array]]] = {
    f"lapack_{letter}{name}_ffi": routine
    for letter in "sd"
    for name, routine in (("getrf", _factor_lu), ("potrf", _factor_cholesky), ("trsm", _solve_triangular))
}


def is_inlined(op: Op) -> bool:
    """Whether this is a custom call that `call` can stand in for."""
    routine = _ROUTINES.get(op.attributes.get("call_target_name", ""))
    if routine is None or op.has_effect or len(op.operands) != 1 + (routine is _solve_triangular):
        return False
    return all(x.size and x.rank >= 2 and x.dtype in (dtypes.F32, dtypes.F64) for x in op.operands)


def call(bank: Bank, op: Op, operands: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
    """The buffers of a LAPACK call hold each matrix by columns."""
    on, results = _Arithmetic(bank, op), [np.empty(shape, int) for shape in shapes]
    for place in np.ndindex(operands[0].shape[:-2]):
        matrices = [x[place].reshape(x.shape[:-3:-1]).T.copy() for x in operands]
        for result, found in zip(results, _ROUTINES[op.call_target_name](on, op, *matrices), strict=True):
            result[place] = found.T.reshape(result.shape[len(place) :])
    return results
