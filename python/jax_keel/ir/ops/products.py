"""Sums of products: dots, and so convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

from jax_keel.ir.axes import Axes, AxisMap, Shape, following
from jax_keel.ir.dtypes import DType
from jax_keel.ir.graph import Type, Value
from jax_keel.ir.ops.folds import Fold


class Side(NamedTuple):
    """The roles of one operand's axes. The k-th of each role is paired with the other side's."""

    batch: Axes
    contracting: Axes

    def free(self, x: Value) -> list[int]:
        return [axis for axis in range(x.rank) if axis not in self.batch and axis not in self.contracting]


class Sizes(NamedTuple):
    """A product as a batch of matrix products."""

    batch: int
    lhs: int
    rhs: int
    depth: int

    @property
    def products(self) -> int:
        return self.batch * self.lhs * self.rhs * self.depth


class Product(Fold):
    """The operands have one type, and the result may have another."""

    lhs: Side
    rhs: Side
    # Otherwise exactly the products of the definition are summed.
    allows_winograd: bool = False
    combiner = "add"

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.lhs, self.rhs

    @property
    def sizes(self) -> Sizes:
        lhs, rhs = self.operands
        batch, depth = (math.prod([lhs.shape[axis] for axis in axes]) for axes in self.lhs)
        return Sizes(batch, lhs.size // (batch * depth), rhs.size // (batch * depth), depth)

    def with_operand(self, position: int, x: Value, side: Side) -> Self:
        operands = [self.operands[0], x] if position else [x, self.operands[1]]
        return self.like(operands, rhs=side) if position else self.like(operands, lhs=side)

    def result_axes(self) -> list[tuple[int | None, int | None]]:
        """The axis of each operand for each of the result: the batch, the rest of `lhs`, then the rest of `rhs`."""
        left, right = self.lhs.free(self.operands[0]), self.rhs.free(self.operands[1])
        return [*zip(self.lhs.batch, self.rhs.batch), *[(x, None) for x in left], *[(None, x) for x in right]]

    def _extents(self) -> list[int]:
        lhs, rhs = self.operands
        return [rhs.shape[right or 0] if left is None else lhs.shape[left] for left, right in self.result_axes()]

    def infer(self) -> list[Type]:
        return [(self.result.dtype, self._in_blocks(self._extents()))]

    def is_valid(self) -> bool:
        lhs, rhs = self.operands
        pairs = zip(sum(self.lhs, ()), sum(self.rhs, ()), strict=True)
        return lhs.dtype is rhs.dtype and all(lhs.shape[left] == rhs.shape[right] for left, right in pairs)

    def iteration_space(self) -> tuple[Shape, Axes]:
        kept = self.result.shape[bool(self.blocks) :]
        shape = (*kept, *[self.operand.shape[axis] for axis in self.lhs.contracting])
        return shape, tuple(range(len(kept), len(shape)))

    def axis_map(self) -> AxisMap:
        shape, folded = self.iteration_space()
        pairs = [*self.result_axes(), *zip(self.lhs.contracting, self.rhs.contracting)]
        sides = list(zip(*pairs)) or [(), ()]
        reads = [following(map(axes.index, range(x.rank))) for x, axes in zip(self.operands, sides)]
        return AxisMap(shape, [x.shape for x in self.operands], reads, folded)

    @property
    def flops(self) -> int:
        return 2 * super().flops


class Dot(Product, name="dot_general"):
    spelling = ("dot_dimension_numbers",)

    @classmethod
    def read(cls, attributes: dict[str, Any], rank: int) -> dict[str, Any]:
        for side in ("lhs", "rhs"):
            attributes[side] = Side(*[attributes.pop(f"{side}_{x}_dimensions") for x in ("batching", "contracting")])
        return attributes


class Stream(NamedTuple):
    """A thin product reads one operand, its matrix, once and in the order of its memory."""

    slot: int
    # Memory runs along the sum, and not along the results.
    is_along: bool


class Contraction(Product, name="dot_general"):
    """A dot for which `select` has chosen how it runs."""

    # By register tiles, or as a loop nest. None only while `select` is at work.
    family: Literal["contraction", "nest"] | None = None
    # The result is transposed by it.
    permutation: Axes | None = None
    # Only in the family of tiles.
    stream: Stream | None = None
    is_stablehlo = False

    def result_axes(self) -> list[tuple[int | None, int | None]]:
        natural = super().result_axes()
        return natural if self.permutation is None else [natural[axis] for axis in self.permutation]


def dot_general(
    lhs: Value,
    rhs: Value,
    contracting: tuple[Sequence[int], Sequence[int]],
    batching: tuple[Sequence[int], Sequence[int]] = ((), ()),
    dtype: DType | None = None,
    allows_winograd: bool = False,
) -> Value:
    left, right = (Side(tuple(batch), tuple(summed)) for batch, summed in zip(batching, contracting, strict=True))
    shape = [lhs.shape[axis] for axis in (*left.batch, *left.free(lhs))] + [rhs.shape[axis] for axis in right.free(rhs)]
    types = [(dtype or lhs.dtype, tuple(shape))]
    return Dot([lhs, rhs], types, lhs=left, rhs=right, allows_winograd=allows_winograd).result
