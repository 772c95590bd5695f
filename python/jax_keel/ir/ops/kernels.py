"""What is left once ops have been fused."""

from __future__ import annotations

from typing import Literal

from jax_keel.ir.dtypes import U8
from jax_keel.ir.graph import PARAMETER, Op
from jax_keel.ir.kernel import Kernel
from jax_keel.ir.ops.control import While, calls, flops_of
from jax_keel.ir.ops.folds import Combining, Sort
from jax_keel.ir.ops.indexing import DynamicUpdateSlice
from jax_keel.ir.ops.maps import Map
from jax_keel.ir.ops.sources import Iota
from jax_keel.ir.ops.views import View

Family = Literal["attention", "blank", "contraction", "cumulative", "nest", "registers", "scatter", "sort"]

# The ops whose loops a kernel runs, and all that a kernel can hold.
STRUCTURED = (Combining, Sort, DynamicUpdateSlice)
FUSABLE = (Map, View, Iota, *STRUCTURED)


class Fusion(Op, name="fusion"):
    """One kernel to be. Its region computes its results from its operands."""

    # Which schedule builds it.
    family: Family
    # The positions in the region of the ops that the kernel's loops run over, the lead first. Others are inlined.
    roots: tuple[int, ...] = ()
    scheduled: Kernel | None = None
    # The runs in one launch that it was scheduled for. They steer its lanes, and so the order of its sums.
    repeats: float = 1
    is_stablehlo = False

    @property
    def kernel(self) -> Kernel:
        assert self.scheduled, f"{self!r} has not been scheduled"
        return self.scheduled

    @property
    def lead(self) -> Op:
        inside = self.regions[0].ops
        return inside[self.roots[0]] if self.roots else next((x for x in inside if isinstance(x, While)), inside[-1])

    def is_valid(self) -> bool:
        return calls(self, self.regions[0], self.operands)

    @property
    def flops(self) -> int:
        return flops_of(self.regions[0])

    @property
    def label(self) -> str:
        return self.lead.name if self.regions[0].ops else self.name


class RegisterFusion(Fusion):
    """A kernel that keeps its small arrays in registers. Its region may hold control flow."""

    # A lane keeps arrays of up to this many elements in registers.
    limit: int
    # For each dimension of its batch, the axis of each of `region`'s parameters and results of ops, in that order.
    batch_axes: tuple[tuple[int | None, ...], ...]
    in_loop: bool


class Unpack(Op, name="unpack"):
    """In a kernel: the elements that share the bytes of one of its operands, the first lowest."""

    is_stablehlo = False

    def is_valid(self) -> bool:
        stored, each = self.operand, self.result.dtype.per_byte
        is_bytes = stored.producer is PARAMETER and stored.dtype is U8
        return is_bytes and each > 1 and stored.size == -(-self.result.size // each)


class Alias(Op, name="view"):
    """The operand's own bytes, from byte `offset` on, under another type and shape. It needs no task."""

    offset: int
    is_stablehlo = False

    def is_valid(self) -> bool:
        return self.offset + self.result.nbytes <= self.operand.nbytes
