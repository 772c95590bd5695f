"""Bounds what grows exponentially along a chain of inlined ops.

To read through a reshape that merges axes, an index is divided into one for each of them. The next such reshape
divides sums of those quotients again. So both the formula and the bounds that `codegen/index.py` can show for its
dividends grow exponentially along the chain. So does the code of short folds that are written out within each other.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from jax_keel.ir import ops
from jax_keel.ir.graph import Op

MAX_TERMS = 64
MAX_COPIES = 64
# Dividends are 64-bit numbers.
MAX_DIVIDEND = 1 << 62


class Growth(NamedTuple):
    """By what factors the ops on the way from a root have multiplied an index's terms, its bounds, and the code."""

    terms: int = 1
    slack: int = 1
    copies: int = 1

    def through(self, op: Op) -> Growth:
        """That of the op's operands."""
        if isinstance(op, ops.Fold):
            return self._replace(copies=self.copies * op.steps)
        if not isinstance(op, ops.Reshape):
            return self
        merges = _merged_axes(op.operands[0].shape, op.result.shape)
        terms = max(map(len, merges), default=1)
        # A remainder, x - d * (x // d), seems to range twice as far as x does.
        slack = max([2 * math.prod(extents[:-1]) for extents in merges], default=1)
        return Growth(self.terms * terms, self.slack * slack, self.copies)

    def join(self, other: Growth) -> Growth:
        return Growth(*map(max, self, other))

    def admits(self, op: Op) -> bool:
        """Whether this op may be inlined too."""
        after = self.through(op)
        if after.terms == self.terms:
            return after.copies <= MAX_COPIES
        # A kernel may divide its own loop counters first, which loosens the bounds by up to twice the size.
        fits = 2 * op.result.size**2 * self.slack < MAX_DIVIDEND
        return self.terms == 1 or (fits and after.terms <= MAX_TERMS)


NO_GROWTH = Growth()


def _merged_axes(source: tuple[int, ...], result: tuple[int, ...]) -> list[list[int]]:
    """The extents of each run of several source axes that no boundary between the result's axes separates."""
    boundaries = {math.prod(result[:axis]) for axis in range(len(result))}
    runs: list[list[int]] = []
    before = 1
    for extent in source:
        if extent > 1:
            if before in boundaries or not runs:
                runs.append([])
            runs[-1].append(extent)
            before *= extent
    return [run for run in runs if len(run) > 1]
