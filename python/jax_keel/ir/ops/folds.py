"""Ops that combine elements by a region, which works on values of rank 0."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from jax_keel.ir.axes import Axes, AxisMap, Shape, following
from jax_keel.ir.dtypes import BOOL, DType
from jax_keel.ir.graph import Graph, Op, Type, Value, types_of
from jax_keel.ir.ops.control import build
from jax_keel.ir.ops.sources import constant

# What a region is known to do. The first seven are maps of that name, and the next two fold a value and an index.
Combiner = Literal["add", "multiply", "maximum", "minimum", "and", "or", "xor", "argmax", "argmin", "assign"]


class Accumulator(NamedTuple):
    """How a fold holds its running value."""

    dtype: DType
    # A second value collects what the additions round away.
    is_compensated: bool = False
    # The terms are taken one by one, first to last.
    is_ordered: bool = False
    # A term that is a product is not rounded before it is added.
    uses_fma: bool = False
    # The type in which a nest may first add short runs of terms.
    run_type: DType | None = None

    @property
    def dtypes(self) -> list[DType]:
        return [self.dtype] * (1 + self.is_compensated)


class Combining(Op):
    combiner: Combiner | None = None
    # `select` decides it, so that every kernel family rounds alike. A scatter has none.
    accumulator: Accumulator | None = None

    @property
    def held(self) -> Accumulator:
        assert self.accumulator, f"{self!r} has not been selected"
        return self.accumulator


class Fold(Combining):
    """Some axes of its iteration space are folded away."""

    # After `select`: it folds this many parts of its steps on their own, which a first axis of its results counts.
    blocks: int | None = None

    @property
    def steps(self) -> int:
        shape, folded = self.iteration_space()
        return math.prod([shape[axis] for axis in folded])

    @property
    def flops(self) -> int:
        return math.prod(self.iteration_space()[0])

    def _in_blocks(self, shape: Sequence[int]) -> Shape:
        return (self.blocks, *shape) if self.blocks else tuple(shape)


class Reduce(Fold, name="reduce"):
    """The operands are the inputs, then their initial values."""

    dimensions: Axes
    # A sum takes its terms one by one, in their own type.
    in_order: bool = False
    # It folds the blocks of another, and is not cut again.
    is_final: bool = False
    spelling = ("dimensions",)

    @classmethod
    def read(cls, attributes: dict[str, Any], rank: int) -> dict[str, Any]:
        return attributes | {"dimensions": tuple(sorted(attributes["dimensions"]))}

    def infer(self) -> list[Type]:
        shape = self._in_blocks([n for axis, n in enumerate(self.operand.shape) if axis not in self.dimensions])
        return [(x.dtype, shape) for x in self.operands[: len(self.operands) // 2]]

    def is_valid(self) -> bool:
        scalars, region = [(x.dtype, ()) for x in self.results], self.regions[0]
        takes = types_of(region.parameters) == scalars * 2
        return takes and types_of(self.operands[len(scalars) :]) == scalars == types_of(region.results)

    def iteration_space(self) -> tuple[Shape, Axes]:
        return self.operand.shape, self.dimensions

    def axis_map(self) -> AxisMap:
        reads = [following(range(x.rank)) for x in self.operands]
        return AxisMap(self.operand.shape, [x.shape for x in self.operands], reads, self.dimensions)


class Cumulative(Combining, name="cumulative"):
    """A running fold, inclusive. The region's left operand is the one with the lower indices, also in reverse."""

    dimension: int
    reverse: bool = False
    # After `select`: it folds blocks of this many steps on their own. A second operand then has, along the same axis,
    # the value that each block starts from, in the order in which the fold meets them.
    block_steps: int | None = None
    is_stablehlo = False

    def infer(self) -> list[Type]:
        return [self.operand.type]

    def axis_map(self) -> AxisMap:
        return self._axis_map(*[following(range(x.rank)) for x in self.operands], mixed=[self.dimension])

    @property
    def flops(self) -> int:
        return self.result.size


class Sort(Op, name="sort"):
    dimension: int
    is_stable: bool = False

    @classmethod
    def read(cls, attributes: dict[str, Any], rank: int) -> dict[str, Any]:
        return attributes | {"dimension": attributes.get("dimension", -1) % rank}

    def infer(self) -> list[Type]:
        return types_of(self.operands)

    def axis_map(self) -> AxisMap:
        return self._axis_map(*[following(range(x.rank)) for x in self.operands], mixed=[self.dimension])


def identity(combiner: Combiner, dtype: DType) -> Any:
    """The NumPy scalar that `combiner` can be applied to without changing a number. See also `neutral`."""
    if combiner in ("add", "or", "xor", "multiply"):
        return np.asarray(combiner == "multiply").astype(dtype.numpy)[()]
    if dtype is BOOL:
        return np.bool_(combiner != "maximum")
    if combiner == "and":
        return np.asarray(-1).astype(dtype.numpy)[()]
    if dtype.is_integer:
        limits = ml_dtypes.iinfo(dtype.numpy)
        return dtype.numpy.type(limits.min if combiner == "maximum" else limits.max)
    infinity = np.asarray(-math.inf if combiner == "maximum" else math.inf).astype(dtype.numpy)[()]
    if np.isnan(infinity):
        finite = ml_dtypes.finfo(dtype.numpy)
        return finite.min if combiner == "maximum" else finite.max
    return infinity


def neutral(combiner: Combiner, dtype: DType) -> Any:
    """The identity that changes no bit. That of a float sum is -0, since +0 would turn a -0 into +0."""
    plain = identity(combiner, dtype)
    return -plain if combiner == "add" and (dtype.is_float or dtype.is_complex) else plain


def combine(combiner: Combiner, x: Value, y: Value) -> Value:
    """For a combiner of one operand."""
    return y if combiner == "assign" else Op.named[combiner].of(x, y)


def combiner_region(combiner: Combiner, dtype: DType) -> Graph:
    return build([(dtype, ())] * 2, lambda x, y: combine(combiner, x, y))


def reduce(x: Value, dimensions: Sequence[int], combiner: Combiner, initial: Value | None = None) -> Value:
    """`initial` is of rank 0, and by default the combiner's identity."""
    if initial is None:
        if not dimensions:
            return x
        initial = constant(identity(combiner, x.dtype), x.dtype)
    return reduce_with([x], [initial], dimensions, combiner_region(combiner, x.dtype), combiner).result


def reduce_with(
    inputs: Sequence[Value],
    initials: Sequence[Value],
    dimensions: Sequence[int],
    region: Graph,
    combiner: Combiner | None = None,
) -> Reduce:
    """A reduction by any region, which the new op owns."""
    return Reduce([*inputs, *initials], None, [region], dimensions=tuple(sorted(dimensions)), combiner=combiner)
