"""Writes part of a chain as one fusion, in the form that the attention family reads.

    scores   [batch, row, key]     a dot of [batch, row, depth] and [batch, key, depth], or a map
    rows     [batch, row]          a reduce of scores, or a map
    sums     [batch, row, depth]   a dot of scores and [batch, key, depth]
             [batch, key, depth]   a dot of scores and [batch, row, depth]

Views bring the operands into these forms, and the results back into the program's.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence

from jax_keel.ir import ops
from jax_keel.ir.graph import Op, Uses, Value, collect
from jax_keel.machine.splitting import COSTLY_CHUNKS
from jax_keel.passes.attention.chains import Chain
from jax_keel.passes.attention.layouts import Digit, Layout, Role, digits, having, rearrange, size

# How far back views and maps are copied into the kernel. Indices grow with each reshape.
MAX_INLINED_DEPTH = 12
# A sum over the rows is cut into parts of at least this many, and at least as many as a head is deep.
LEAST_PART_ROWS = 128


def _is_literal(x: Value) -> bool:
    return isinstance(x.producer, ops.Constant) and x.size == 1


class Writer:
    """`borders` are the ops that are never copied, since kernels stand in for them."""

    def __init__(self, chain: Chain, members: Sequence[Op], uses: Uses, borders: Container[Op]) -> None:
        self.chain, self.uses, self.borders = chain, uses, borders
        self.batch, self.rows, self.keys = map(chain.axis, (Role.BATCH, Role.ROW, Role.KEY))
        self.parts = _parts(chain, members)
        self.parameters: dict[Value, Value] = {}
        self.inner: dict[Value, Value] = {}
        self._copies: dict[Value, Value] = {}
        self._views: dict[Hashable, Value] = {}
        self._spread: dict[Value, bool] = {}
        for op in members:
            self.inner[op.result] = self._write(op)
            self.inner[op.result].producer.source = self.inner[op.result].producer.source or op.source

    def _form(self, layout: Layout, depth: Sequence[Digit] | None = None) -> Layout:
        """The kernel's layout of a value."""
        if depth is not None:
            return [self.batch, self.keys if having(Role.KEY, layout) else self.rows, depth]
        return [self.batch, self.rows, self.keys] if having(Role.KEY, layout) else [self.batch, self.rows]

    def _read(self, op: Op, slot: int, depth: Sequence[Digit] | None = None) -> Value:
        x, layout = op.operands[slot], self.chain.reads[op][slot]
        if x in self.inner and self.chain.is_inner(op, slot):
            return self.inner[x]
        form, have = self._form(layout, depth), digits(layout)
        key = x, *[(have.index(digit), digit.extent) for digit in digits(form)], *map(size, form), form[1] is self.keys
        if key not in self._views:
            self._views[key] = rearrange(
                self._copy(x, MAX_INLINED_DEPTH, len(form) > 2 and depth is None), layout, form
            )
        return self._views[key]

    def _write(self, op: Op) -> Value:
        chain = self.chain
        if isinstance(op, ops.Map):
            operands = [self._read(op, slot) for slot in range(len(op.operands))]
            return op.like(operands, [(op.result.dtype, operands[0].shape)]).result
        if isinstance(op, ops.Reduce):
            assert op.combiner
            return ops.reduce(self._read(op, 0), (2,), op.combiner)
        if op in chain.weighted:
            slot, summed = chain.weighted[op]
            factors = self._read(op, slot), self._read(op, 1 - slot, having(Role.DEPTH, chain.reads[op][1 - slot]))
            sums = ops.dot_general(*factors, ([2 if summed is Role.KEY else 1], [1]), ([0], [0]), op.result.dtype)
            if not self.is_in_parts(op):
                return sums
            assert chain.dtype
            return sums.producer.like(factors, [(chain.dtype, (self.parts, *sums.shape))], blocks=self.parts).result
        if isinstance(op, ops.Dot):
            depth, keys = having(Role.DEPTH, chain.reads[op][0]), int(not having(Role.KEY, chain.reads[op][0]))
            factors = self._read(op, 1 - keys, depth), self._read(op, keys, depth)
            return ops.dot_general(*factors, ([2], [2]), ([0], [0]), op.result.dtype)
        x, shape = self._read(op, 0), list(map(size, self._form(chain.layouts[op.result])))
        return ops.broadcast_in_dim(x, shape, range(x.rank))

    def _is_spread(self, x: Value, budget: int) -> bool:
        """Whether a value is made of positions and of smaller arrays alone, as a causal mask is."""
        op = x.producer
        if x not in self._spread:
            if (
                isinstance(op, ops.Iota)
                or x.size == 1
                or (isinstance(op, ops.StridedView) and op.operand.size < x.size)
            ):
                self._spread[x] = True
            elif budget and op not in self.borders and isinstance(op, (ops.Map, ops.StridedView)):
                self._spread[x] = len(op.results) == 1 and all(self._is_spread(y, budget - 1) for y in op.operands)
            else:
                self._spread[x] = False
        return self._spread[x]

    def _is_inlined(self, x: Value, budget: int, is_table: bool) -> bool:
        """A map is inlined if the kernel then reads no more memory. For a mask or a bias it may repeat work."""
        op = x.producer
        if not budget or op in self.borders or len(op.results) != 1 or x.dtype.is_complex:
            return False
        if isinstance(op, ops.Map) and x.size > 1:
            large = [y for y in op.operands if not self._is_spread(y, budget)]
            is_free = is_table or (op.is_cheap and self.uses.is_read_once(x))
            return is_free and sum(y.nbytes for y in large) <= x.nbytes
        return isinstance(op, (ops.StridedView, ops.DynamicSlice, ops.Iota))

    def _copy(self, x: Value, budget: int, is_table: bool) -> Value:
        if x not in self._copies:
            if _is_literal(x) or self._is_inlined(x, budget, is_table):
                operands = [self._copy(y, budget - 1, is_table) for y in x.producer.operands]
                self._copies[x] = x.producer.like(operands).result
            else:
                self._copies[x] = self.parameters[x] = Value(*x.type)
        return self._copies[x]

    def is_in_parts(self, op: Op) -> bool:
        return self.parts > 1 and op in self.chain.weighted and self.chain.weighted[op][1] is Role.ROW

    def _restored(self, x: Value, held: Value) -> Value:
        layout = self.chain.layouts[x]
        depth = having(Role.DEPTH, layout) if x.producer in self.chain.weighted else None
        return rearrange(held, self._form(layout, depth), layout)

    def fusion(self, outputs: dict[Value, list[Op]]) -> dict[Value, Value]:
        """Each output comes with the views that follow it. Gives what replaces the last of them."""
        results = []
        for x, views in outputs.items():
            held = self.inner[x]
            results.append(held if self.is_in_parts(x.producer) else _viewed(self._restored(x, held), views))
        region = collect(list(self.parameters.values()), results)
        lead = next(n for n, op in enumerate(region.ops) if isinstance(op, ops.Dot) and op.rhs.contracting == (2,))
        types, source = [x.type for x in results], region.ops[lead].source
        fusion = ops.Fusion(list(self.parameters), types, [region], source, family="attention", roots=(lead,))
        replaced = {}
        for (x, views), result in zip(outputs.items(), fusion.results, strict=True):
            if self.is_in_parts(x.producer):
                result = _viewed(self._restored(x, ops.convert(ops.reduce(result, (0,), "add"), x.dtype)), views)
            replaced[views[-1].result if views else x] = result
        return replaced


def _viewed(x: Value, views: Sequence[Op]) -> Value:
    for view in views:
        x = view.like([x]).result
    return x


def _parts(chain: Chain, members: Sequence[Op]) -> int:
    """Into how many parts a sum over the rows is cut, so that few heads still make work for many threads."""
    depths = [size(having(Role.DEPTH, chain.layouts[op.result])) for op in members if op in chain.weighted]
    most = chain.extent(Role.ROW) // max([LEAST_PART_ROWS, *depths])
    return max(min(COSTLY_CHUNKS // chain.extent(Role.BATCH), most), 1)
