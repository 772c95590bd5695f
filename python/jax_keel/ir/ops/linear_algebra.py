"""Factorisations and solves over the last two axes, with LAPACK's meaning. Their types are float32 and wider."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from jax_keel.ir.axes import Axes, AxisMap, Shape, following
from jax_keel.ir.dtypes import C64, C128, F32, F64, I32
from jax_keel.ir.graph import Op, Type, Value
from jax_keel.ir.ops.maps import compare
from jax_keel.ir.ops.sources import iota

Transposition = Literal["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"]
# By LAPACK's letters.
TRANSPOSITIONS: dict[str, Transposition] = {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}
# Each with the letter of its routines.
LAPACK_TYPES = {F32: "s", F64: "d", C64: "c", C128: "z"}
_REALS = {F32: F32, F64: F64, C64: F32, C128: F64}


def lapack_layouts(rank: int, arrays: Iterable[Value]) -> tuple[Axes, ...]:
    """From the minor axis to the major. Arrays of this rank are matrices, which lie by columns."""
    by_columns = (rank - 2, rank - 1, *reversed(range(rank - 2)))
    return tuple(by_columns if x.rank == rank else tuple(reversed(range(x.rank))) for x in arrays)


def triangle(shape: Shape, lower: bool) -> Value:
    """The mask of one triangle of each matrix, with the diagonal."""
    rows, columns = (iota(I32, shape, axis) for axis in (len(shape) - 2, len(shape) - 1))
    return compare("GE" if lower else "LE", rows, columns)


class LinearAlgebra(Op):
    """Every operand and result starts with the axes of the batch."""

    @property
    def batch(self) -> Shape:
        return self.operand.shape[:-2]

    def is_valid(self) -> bool:
        kinds = {(x.dtype, x.shape[: len(self.batch)]) for x in self.operands}
        return self.operand.dtype in LAPACK_TYPES and self.operand.rank >= 2 and len(kinds) == 1

    def axis_map(self) -> AxisMap:
        reads = [following(range(x.rank)) for x in self.operands]
        return self._axis_map(*reads, mixed=range(len(self.batch), self.result.rank))


class Elimination(LinearAlgebra):
    """It makes a fixed number of plain steps, so a small one can be written out in registers."""


class FactorLU(Elimination, name="factor_lu"):
    """Both factors in one matrix; the pivots, from 1; and the first column, from 1, whose pivot is zero, or else 0."""

    is_stablehlo = False

    def infer(self) -> list[Type]:
        *batch, rows, columns = self.operand.shape
        return [self.operand.type, (I32, (*batch, min(rows, columns))), (I32, tuple(batch))]


class FactorCholesky(Elimination, name="factor_cholesky"):
    """The factor of one triangle, with zeros in the other; and the first column, from 1, whose pivot is zero or
    negative, or else 0. If there is one, the triangle is NaN.
    """

    lower: bool
    is_stablehlo = False

    def infer(self) -> list[Type]:
        return [self.operand.type, (I32, self.operand.shape[:-2])]


class TriangularSolve(Elimination, name="triangular_solve"):
    left_side: bool
    lower: bool
    unit_diagonal: bool
    transpose_a: Transposition

    def infer(self) -> list[Type]:
        return [self.operands[1].type]


class PivotsToPermutation(LinearAlgebra, name="pivots_to_permutation"):
    """The order of a matrix's rows, after each has in turn changed places with its pivot, which counts from 0."""

    is_stablehlo = False

    @property
    def batch(self) -> Shape:
        return self.operand.shape[:-1]

    def is_valid(self) -> bool:
        return self.operand.dtype is I32 and 0 < self.operand.shape[-1] <= self.result.shape[-1]

    def infer(self) -> list[Type]:
        return [(I32, (*self.batch, self.result.shape[-1]))]


class FactorQR(LinearAlgebra, name="factor_qr"):
    """R, with Householder's reflectors below it; and their factors tau.

    Within `select` it may take a second matrix, and then also gives the product of Q's adjoint with that.
    """

    is_stablehlo = False

    def infer(self) -> list[Type]:
        taus = (self.operand.dtype, (*self.batch, min(self.operand.shape[-2:])))
        return [self.operand.type, taus, *[x.type for x in self.operands[1:]]]


class MultiplyByQ(LinearAlgebra, name="multiply_by_q"):
    """From the results of `FactorQR` and a matrix. Without that, it gives as many columns of Q as the first has."""

    left_side: bool = True
    adjoint: bool = False
    is_stablehlo = False

    def is_valid(self) -> bool:
        (rows, columns), (_, taus, *other) = self.operand.shape[-2:], self.operands
        fits = other[0].shape[len(self.batch) :][not self.left_side] == rows if other else columns <= rows
        return super().is_valid() and fits and taus.shape[-1] <= min(rows, columns)

    def infer(self) -> list[Type]:
        return [self.operands[2 if len(self.operands) > 2 else 0].type]


class Eigensystem(LinearAlgebra, name="eigensystem"):
    """Of the Hermitian matrix with this triangle: eigenvectors, rising eigenvalues, and a status, 0 for success."""

    lower: bool
    is_stablehlo = False

    def infer(self) -> list[Type]:
        return [self.operand.type, (_REALS[self.operand.dtype], self.operand.shape[:-1]), (I32, self.batch)]


class FactorSVD(LinearAlgebra, name="factor_svd"):
    """A matrix of no meaning, the falling singular values, U, the adjoint of V, and a status that is 0 for success."""

    routine: Literal["gesdd", "gesvd"]
    # LAPACK's letter for all singular vectors, the leading ones, or none. With none, U and V have no meaning.
    vectors: Literal["A", "S", "N"]
    is_stablehlo = False

    def infer(self) -> list[Type]:
        dtype, count = self.operand.dtype, min(self.operand.shape[-2:])
        u, v = ((dtype, (*self.batch, *x.shape[-2:])) for x in self.results[2:4])
        return [self.operand.type, (_REALS[dtype], (*self.batch, count)), u, v, (I32, self.batch)]
