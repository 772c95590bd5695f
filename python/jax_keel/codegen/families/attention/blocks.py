"""The sizes of an attention kernel's blocks, and the pieces of code that all its parts share."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from jax_keel.codegen import elements
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.families.attention.problem import Problem
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.machine.costs import LINE_BYTES
from jax_keel.machine.splitting import round_up

# The queries of a block. More would stream the keys less often, but waste more at a mask's edge and fill the cache.
MOST_ROWS = 48
# Up to this many queries do not repay packing the keys, and are one block.
THIN_ROWS = 7
# Scores that fill the second cache so many times come from further out, as the keys then do, and are fetched ahead.
LONG_SHARE = 2
# A tile of sums is this many vectors wide, and at most this high.
TILE_VECTORS, MOST_TILE_ROWS = 2, 12


class Live(NamedTuple):
    """The panels of keys that a block of queries works on. There is at least one."""

    first: Reg
    stop: Reg


class Blocks:
    def __init__(self, b: KernelBuilder, problem: Problem) -> None:
        self.b, self.problem = b, problem
        self.type = elements.register_type(problem.dtype)
        self.lanes = b.target.lanes(self.type.size)
        # A panel is as many keys, or elements of a line, as a tile is wide.
        self.width = TILE_VECTORS * self.lanes
        self.height = min((b.target.vector_registers - 4) // TILE_VECTORS, MOST_TILE_ROWS)
        self.panels = -(-problem.keys.extent // self.width)
        rows = problem.rows.extent
        self.is_thin = rows <= THIN_ROWS
        even = -(-rows // max(-(-rows // MOST_ROWS), problem.parts.extent))
        self.rows = rows if self.is_thin else round_up(even, self.height)
        self.count = -(-rows // self.rows)
        # From one row of scores to the next: an odd number of cache lines, so that rows do not share cache sets.
        line = LINE_BYTES // self.type.size
        self.stride = (-(-self.panels * self.width // line) | 1) * line
        self.is_long = self.rows * self.stride * self.type.size >= LONG_SHARE * b.target.l2_bytes

    def array(self, size: int) -> Reg:
        return self.b.scratch(size * self.type.size)

    def at(self, array: Reg, position: Reg | int) -> Reg:
        return self.b.offset(array, self.type, position)

    def vectors(self, extent: int) -> list[tuple[int, int]]:
        """The start and the lanes of each vector of so many elements."""
        return [(start, min(self.lanes, extent - start)) for start in range(0, extent, self.lanes)]

    def filled(self, x: Reg, lanes: int, filler: Reg) -> Reg:
        """A whole vector, from one of so many lanes."""
        b, picks = self.b, [min(lane, lanes) for lane in range(self.lanes)]
        return b.splat(x, lanes) if lanes == self.lanes else b.shuffle(b.splat(x, lanes), picks, b.splat(filler, lanes))


def fold_lanes(x: Reg, combine: Callable[[Reg, Reg], Reg]) -> Reg:
    while (half := x.lanes // 2) > 0:
        x = combine(x.builder.shuffle(x, range(half)), x.builder.shuffle(x, range(half, 2 * half)))
    return x
