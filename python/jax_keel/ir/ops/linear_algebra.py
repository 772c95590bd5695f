"""Factorisations and solves over the last two axes, with LAPACK's meaning. Their types are float32 and wider."""

from __future__ import annotations

from typing import Literal

from jax_keel.ir.axes import Axes, AxisMap, following
from jax_keel.ir.dtypes import I32
from jax_keel.ir.graph import Op, Type

Transposition = Literal["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"]
# By LAPACK's letters.
TRANSPOSITIONS: dict[str, Transposition] = {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}


def by_columns(rank: int) -> Axes:
    """The layout of LAPACK's matrices, from the minor axis to the major."""
    return (rank - 2, rank - 1, *reversed(range(rank - 2)))


class LinearAlgebra(Op):
    def is_valid(self) -> bool:
        return self.operand.dtype.bits >= 32 and len({(x.dtype, x.shape[:-2]) for x in self.operands}) == 1

    def axis_map(self) -> AxisMap:
        rank = self.operand.rank
        return self._axis_map(*[following(range(rank))] * len(self.operands), mixed=(rank - 2, rank - 1))


class FactorLU(LinearAlgebra, name="factor_lu"):
    """Both factors in one matrix; the pivots, from 1; and the first column, from 1, whose pivot is zero, or else 0."""

    is_stablehlo = False

    def infer(self) -> list[Type]:
        *batch, rows, columns = self.operand.shape
        return [self.operand.type, (I32, (*batch, min(rows, columns))), (I32, tuple(batch))]


class FactorCholesky(LinearAlgebra, name="factor_cholesky"):
    """The matrix with one triangle factored; and the first column, from 1, whose pivot is not positive, or else 0."""

    lower: bool
    is_stablehlo = False

    def infer(self) -> list[Type]:
        return [self.operand.type, (I32, self.operand.shape[:-2])]


class TriangularSolve(LinearAlgebra, name="triangular_solve"):
    left_side: bool
    lower: bool
    unit_diagonal: bool
    transpose_a: Transposition

    def infer(self) -> list[Type]:
        return [self.operands[1].type]
