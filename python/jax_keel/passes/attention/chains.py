"""Finds the ops that work on one table of scores, forward and backward, by spreading out from a sum of exponentials.

A chain holds products that make scores, maps and views of scores, reductions along the keys with maps of their results,
and products that sum the scores away over the keys or over the rows. It says nothing of what the maps compute. An op
may read a value of its own chain in another layout, as in `s + s.T`. That counts as a read from outside.
"""

from __future__ import annotations

from collections.abc import Container

from jax_keel.analysis.numerics import arithmetic_type
from jax_keel.ir import ops
from jax_keel.ir.dtypes import DType
from jax_keel.ir.graph import Op, Uses, Value
from jax_keel.passes.attention.layouts import Digit, Layout, Role, are_alike, digits, fresh, having, reshaped, size

# The deepest head. A kernel holds a block of queries in the first cache, and does not cut the depth.
MOST_DEPTH = 256
# How far back the search for a product goes, and how many ops of a chain are followed further.
MAX_SEARCH, MAX_OPS = 32, 160

_BETWEEN_EXPONENTIAL_AND_SUM = (ops.Convert, ops.Select, ops.Multiply, ops.Reshape, ops.Transpose)


def is_row_reduction(op: Op) -> bool:
    if not isinstance(op, ops.Reduce) or op.combiner not in ("add", "maximum", "minimum") or op.in_order:
        return False
    dtype = op.result.dtype
    return dtype.is_float and ops.splat_value(op.operands[1]) == ops.identity(op.combiner, dtype)


def sums_exponentials(op: Op) -> bool:
    if not isinstance(op, ops.Reduce) or op.combiner != "add":
        return False
    found = [op.operand.producer]
    for maker in found:
        if isinstance(maker, (ops.Exponential, ops.Exp2)):
            return is_row_reduction(op)
        if isinstance(maker, _BETWEEN_EXPONENTIAL_AND_SUM) and len(found) < 8:
            found += [x.producer for x in maker.operands]
    return False


def _is_plain_map(op: Op) -> bool:
    values = [*op.operands, *op.results]
    return isinstance(op, ops.Map) and len(op.results) == 1 and not any(x.dtype.is_complex for x in values)


class Chain:
    def __init__(self, total: ops.Reduce, uses: Uses, taken: Container[Op]) -> None:
        """`taken` are the ops of other chains."""
        self._uses, self._taken = uses, taken
        axes = enumerate(total.operand.shape)
        self._seed = [fresh(extent, Role.KEY if axis in total.dimensions else None) for axis, extent in axes]
        # The type in which all its products multiply.
        self.dtype: DType | None = None
        # The layout in which each op reads its operands, and that of each op's result.
        self.reads: dict[Op, list[Layout]] = {}
        self.layouts: dict[Value, Layout] = {}
        # The products that sum scores away: the slot of the scores, and the role that is summed.
        self.weighted: dict[Op, tuple[int, Role]] = {}
        self._outside: set[Value] = set()
        self._pending: list[Value] = []
        if self.axis(Role.KEY) and self._pull(total.operand, self._seed, MAX_SEARCH):
            while self._pending and len(self.reads) < MAX_OPS:
                self._spread(self._pending.pop())

    def axis(self, role: Role) -> list[Digit]:
        """The longest digit of the rows comes first, so that a block of grouped heads spans few positions."""
        found = having(role, self._seed)
        return sorted(found, key=lambda digit: -digit.extent) if role is Role.ROW else found

    def extent(self, role: Role) -> int:
        return size(self.axis(role))

    def is_inner(self, op: Op, slot: int) -> bool:
        """Whether an op of the chain finds this operand where the chain has made it."""
        x = op.operands[slot]
        if isinstance(op, ops.Dot) and (op not in self.weighted or self.weighted[op][0] != slot):
            return False
        is_held = x in self.layouts and x.producer not in self.weighted
        return is_held and op in self.reads and are_alike(self.layouts[x], self.reads[op][slot])

    def makes_scores(self, op: Op) -> bool:
        return isinstance(op, ops.Dot) and op not in self.weighted

    def has_keys(self, x: Value) -> bool:
        return bool(having(Role.KEY, self.layouts[x]))

    def _add(self, op: Op, reads: list[Layout], layout: Layout) -> None:
        self.reads[op], self.layouts[op.result] = reads, layout
        if op not in self.weighted and self.has_keys(op.result):
            self._pending.append(op.result)

    def _is_all(self, role: Role, layout: Layout) -> bool:
        return set(digits(layout)) == set(self.axis(role))

    def _fits(self, dot: ops.Dot, depth: int) -> bool:
        """The operands must convert exactly to the type in which the chain multiplies."""
        dtype, source = arithmetic_type(dot.result.dtype), dot.operand.dtype
        is_exact = dtype.is_float and source.is_float and source.bits <= dtype.bits
        return is_exact and self.dtype in (None, dtype) and depth <= MOST_DEPTH

    def _pull(self, x: Value, layout: Layout, budget: int) -> bool:
        """Takes in the ops behind a value, if it derives from a product that makes scores."""
        op = x.producer
        if x in self.layouts:
            return op not in self.weighted and are_alike(self.layouts[x], layout)
        if not budget or x in self._outside or op in self._taken:
            return False
        reads = self._reads_of_scores(op, layout) if isinstance(op, ops.Dot) else self._reads_behind(op, layout)
        if reads and not isinstance(op, ops.Dot):
            if not any([self._pull(operand, read, budget - 1) for operand, read in zip(op.operands, reads)]):
                reads = None
        if reads:
            self._add(op, reads, layout)
        else:
            self._outside.add(x)
        return bool(reads)

    def _reads_behind(self, op: Op, layout: Layout) -> list[Layout] | None:
        """The layouts of an op's operands, given that of its result."""
        if _is_plain_map(op):
            return [layout] * len(op.operands)
        if isinstance(op, ops.Reshape):
            return None if (read := reshaped(layout, op.operand.shape)) is None else [read]
        if isinstance(op, ops.Transpose):
            return [[layout[op.permutation.index(axis)] for axis in range(len(layout))]]
        if isinstance(op, ops.BroadcastInDim):
            read = [layout[axis] if n > 1 else [] for n, axis in zip(op.operand.shape, op.broadcast_dimensions)]
            added = [digit for digit in digits(layout) if digit not in digits(read)]
            return [read] if not added or self._is_all(Role.KEY, [added]) else None
        if isinstance(op, ops.Reduce) and is_row_reduction(op) and not having(Role.KEY, layout):
            if keys := reshaped([self.axis(Role.KEY)], [op.operand.shape[axis] for axis in op.dimensions]):
                kept, summed = iter(layout), iter(keys)
                return [[next(summed if axis in op.dimensions else kept) for axis in range(op.operand.rank)], []]
        return None

    def _reads_of_scores(self, dot: ops.Dot, layout: Layout) -> list[Layout] | None:
        """One operand must bring the keys, and the other the rows."""
        pairs = dot.result_axes()
        batch = [axis for axis, pair in zip(layout, pairs) if None not in pair]
        sides = [[axis for axis, pair in zip(layout, pairs) if pair[1 - slot] is None] for slot in (0, 1)]
        rows, keys = sides[::-1] if self._is_all(Role.KEY, sides[0]) else sides
        if not self._is_all(Role.KEY, keys) or not self._fits(dot, dot.sizes.depth):
            return None
        if self.dtype is None:
            self.dtype = arithmetic_type(dot.result.dtype)
            for role, axes in ((Role.BATCH, batch), (Role.ROW, rows)):
                for digit in digits(axes):
                    digit.role = role
        if not self._is_all(Role.ROW, rows):
            return None
        depth = [fresh(dot.operand.shape[axis], Role.DEPTH) for axis in dot.lhs.contracting]
        reads: list[Layout] = []
        for slot, side in enumerate(dot.sides):
            known = dict(zip([*(pair[slot] for pair in pairs), *side.contracting], [*layout, *depth], strict=True))
            reads.append([known[axis] for axis in range(dot.operands[slot].rank)])
        return reads

    def _spread(self, scores: Value) -> None:
        """Takes in the readers of a value."""
        layout = self.layouts[scores]
        for op in self._uses[scores]:
            if op in self.reads or op in self._taken:
                continue
            if _is_plain_map(op):
                self._add(op, [layout] * len(op.operands), layout)
                for operand in op.operands:
                    self._pull(operand, layout, MAX_SEARCH)
            elif isinstance(op, ops.Transpose):
                self._add(op, [layout], [layout[axis] for axis in op.permutation])
            elif isinstance(op, ops.Reshape) and (result := reshaped(layout, op.result.shape)):
                self._add(op, [layout], result)
            elif isinstance(op, ops.Reduce) and is_row_reduction(op):
                if self._is_all(Role.KEY, [layout[axis] for axis in op.dimensions]):
                    self._add(op, [layout, []], [own for axis, own in enumerate(layout) if axis not in op.dimensions])
            elif isinstance(op, ops.Dot):
                self._add_weighted(op, op.operands.index(scores), layout)

    def _add_weighted(self, dot: ops.Dot, slot: int, layout: Layout) -> None:
        ours, theirs, other = dot.sides[slot], dot.sides[1 - slot], dot.operands[1 - slot]
        summed = [layout[axis] for axis in ours.contracting]
        role = Role.KEY if self._is_all(Role.KEY, summed) else Role.ROW
        known = {axis: fresh(other.shape[axis], Role.DEPTH) for axis in theirs.free(other)}
        if not self._is_all(role, summed) or not self._is_all(Role.BATCH, [layout[axis] for axis in ours.batch]):
            return
        if not self._fits(dot, size(digits(known.values()))):
            return
        known |= {to: list(layout[axis]) for to, axis in zip(sum(theirs, ()), sum(ours, ()), strict=True)}
        read = [known[axis] for axis in range(other.rank)]
        result = [
            read[pair[1 - slot] or 0] if (own := pair[slot]) is None else layout[own] for pair in dot.result_axes()
        ]
        self.weighted[dot] = slot, role
        self._add(dot, [read, layout] if slot else [layout, read], result)
