"""Evaluates expressions at one point of a loop nest, or at one vector of points."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

from jax_keel.codegen import access, accumulators, elements, sub_bytes
from jax_keel.codegen import index as indexing
from jax_keel.codegen.access import Counter, Lane
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.elements import Element
from jax_keel.codegen.elements.representation import is_narrow_float
from jax_keel.codegen.expression import Apply, Constant, Fold, Guard, Load, Lookup, Node, Pick, Position
from jax_keel.codegen.index import ZERO, Atom, Index, Quotient
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import BOOL, I32, I64, U32, U64
from jax_keel.ir import dtypes, ops
from jax_keel.ir.dtypes import DType

# A fold inside an expression is written out up to this many steps, so that its loads can be hoisted.
UNROLLED_FOLD = 32
# The same for a user's region with an exponential or the like. The levels of a tree nest, so their copies multiply.
UNROLLED_COSTLY_FOLD = 2
# Along more places than this, nearly all vectors want one arm of a guard, and skip the other. Its masked loads would
# point far outside their array, which is slow where nothing is mapped.
LONG_GUARD = 4096


def counter(register: Reg, extent: int) -> Index:
    """The index that a loop's register holds, which is below `extent`."""
    return Index({Counter(register, 0, extent - 1): 1})


def lane_index(lanes: int) -> Index:
    return indexing.of(Lane(0, lanes - 1))


def registers(values: Sequence[Element]) -> list[Reg]:
    return [part for value in values for part in elements.parts(value)]


def assemble(types: Sequence[DType], parts: Sequence[Reg]) -> list[Element]:
    """The inverse of `registers`."""
    supply = iter(parts)
    return [elements.assemble(dtype, list(itertools.islice(supply, 1 + dtype.is_complex))) for dtype in types]


def settled(fold: Fold, held: list[Element]) -> list[Element]:
    """A fold's results, from its accumulators."""
    return [accumulators.settle(fold.dtypes[0], held[:2])] if fold.held.is_compensated else held[: len(fold.inputs)]


def _only_moves(node: Node) -> bool:
    return all(map(_only_moves, node.children())) if type(node) is Guard else type(node) in (Load, Constant)


class Point:
    """Says what each axis is here, in loop counters and the lane, and which lanes count.

        with b.loop(0, vectors) as loop:
            point = Point(b).at({axis: counter(loop.index, vectors) * 16 + lane_index(16)}, lanes=16)
            point.store(dtype, point.value(node), b.buffer(1), address)

    A point is valid in the block where it was made. Make a new one with `at` inside each loop or branch.
    """

    __slots__ = ("b", "bindings", "known", "lanes", "mask")

    def __init__(self, b: KernelBuilder) -> None:
        self.b = b
        self.bindings: dict[Atom, Index] = {}
        # A schedule may put results here itself, and must for every `Given`.
        self.known: dict[Node, list[Element]] = {}
        self.lanes = 1
        self.mask: Reg | None = None

    def at(self, bindings: Mapping[Atom, Index], *, lanes: int | None = None, mask: Reg | None = None) -> Point:
        """A point further in. It may not bind an axis again, since it keeps what is known here."""
        inner = Point(self.b)
        inner.bindings = {**self.bindings, **bindings}
        inner.known = dict(self.known)
        inner.lanes = lanes or self.lanes
        inner.mask = self.mask if mask is None else mask if self.mask is None else self.mask & mask
        return inner

    def resolve(self, index: Index) -> Index:
        """The index in terms of registers and the lane."""
        parts = []
        for atom, coefficient in index.terms.items():
            bound = self.bindings.get(atom)
            if bound is None:
                if type(atom) is Quotient:
                    bound = self.resolve(atom.dividend) // atom.divisor
                elif type(atom) is Lookup:
                    bound = self._look_up(atom)
                else:
                    assert type(atom) in (Counter, Lane), f"{atom} is not bound"
                    bound = Index({atom: 1})
                self.bindings[atom] = bound
            parts.append((bound, coefficient))
        return indexing.combine(parts, index.constant)

    def _look_up(self, lookup: Lookup) -> Index:
        b, number = self.b, self.register(lookup.node)
        wide = number.lanes == 1 or number.type.bits == 64 or lookup.high >= 1 << 31
        signed, unsigned = (I64, U64) if wide else (I32, U32)
        number = b.maximum(number.to(signed), 0).bitcast(unsigned) if number.type.is_signed else number.to(unsigned)
        clamped = b.minimum(number, b.extent(lookup.high).to(unsigned)).bitcast(signed)
        return Index({Counter(clamped, lookup.low, lookup.high): 1})

    def index(self, index: Index) -> Reg:
        return access.evaluate(self.b, self.resolve(index))

    def load(self, dtype: DType, base: Reg, size: int, address: Index, *, fixed: bool = False) -> Element:
        return access.load(self.b, dtype, base, size, self.resolve(address), self.mask, fixed=fixed)

    def _read(self, load: Load, address: Index) -> Element:
        base = self.b.buffer(load.buffer)
        if load.per_byte > 1:
            return sub_bytes.load(self.b, load.dtype, base, load.size, self.resolve(address), self.mask)
        return self.load(load.dtype, base, load.size, address, fixed=True)

    def store(self, dtype: DType, value: Element, base: Reg, address: Index) -> None:
        """The address must differ in every lane."""
        access.store(self.b, dtype, value, base, self.resolve(address), self.mask)

    def value(self, node: Node) -> Element:
        return (self.known.get(node) or self.values(node))[0]

    def register(self, node: Node) -> Reg:
        """The value of a node that is not complex."""
        (register,) = elements.parts(self.value(node))
        return register

    def values(self, node: Node) -> list[Element]:
        results = self.known.get(node)
        if results is None:
            if type(node) is Apply:
                results = elements.apply(self.b, node.op, [self.value(argument) for argument in node.arguments])
            elif type(node) is Load:
                results = [self._read(node, node.address)]
            elif type(node) is Constant:
                results = [elements.constant(self.b, node.dtype, node.value)]
            elif type(node) is Position:
                results = [elements.from_index(self.b, node.dtype, self.index(node.index))]
            elif type(node) is Pick:
                results = [self.values(node.source)[node.position]]
            elif type(node) is Guard:
                results = [self._guard(node)]
            else:
                assert type(node) is Fold, f"{node} has no value here"
                results = settled(node, self.end_run(node, self._fold(node)))
            self.known[node] = results
        return results

    def _holds(self, condition: Index) -> Reg:
        """Whether an index is not negative: a constant or a scalar wherever the lanes cannot disagree."""
        b, index = self.b, self.resolve(condition)
        if not b.generic and (index.low >= 0 or index.high < 0):
            return b.constant(BOOL, index.low >= 0)
        parts = access.spread(index)
        if parts.pattern and not parts.varying.terms and not b.generic:
            if not parts.uniform.terms:
                return b.vector(BOOL, [index.constant + offset >= 0 for offset in parts.pattern])
            coarse = index // self.lanes
            if not any(map(access.varies, coarse.terms)):
                index = coarse
        return access.evaluate(b, index) >= 0

    def _guard(self, guard: Guard) -> Element:
        b = self.b
        uniform: Reg = b.constant(BOOL, 1)
        mask: Reg | None = None
        for holds in map(self._holds, guard.conditions):
            if holds.constant == 0:
                return self.value(guard.otherwise)
            if holds.lanes == 1:
                uniform &= holds
            elif holds.constant is None:
                mask = holds if mask is None else mask & holds

        if mask is None and uniform.constant is None and (either := self._either_load(guard, uniform)) is not None:
            return either

        # Narrow floats that are only moved meet as they are stored, or they would be rounded again afterwards.
        is_stored = is_narrow_float(guard.dtype) and _only_moves(guard)

        def arm(node: Node, lanes: Reg | None) -> list[Reg]:
            parts = registers([self.at({}, mask=lanes).value(node)])
            return [elements.encode(b, guard.dtype, parts[0])] if is_stored else parts

        def wanted_arm(node: Node, lanes: Reg) -> list[Reg]:
            if type(node) is Constant:
                return arm(node, lanes)
            unused = Constant(guard.dtype, guard.dtype.numpy.type(0))
            return b.choose(b.any(lanes), lambda: arm(node, lanes), lambda: arm(unused, None), speculate=True)

        def taken() -> list[Reg]:
            if mask is None:
                return arm(guard.then, None)
            is_long = not b.generic and any(x.high - x.low > LONG_GUARD for x in guard.conditions)
            run = wanted_arm if is_long else arm
            pairs = zip(run(guard.then, mask), run(guard.otherwise, ~mask), strict=True)
            return [b.select(mask, then, otherwise) for then, otherwise in pairs]

        chosen = b.choose(uniform, taken, lambda: arm(guard.otherwise, None), speculate=True)
        return elements.decode(b, guard.dtype, chosen[0]) if is_stored else elements.assemble(guard.dtype, chosen)

    def _either_load(self, guard: Guard, holds: Reg) -> Element | None:
        """Two arms that read one array, as those of a roll do, need no branch but a choice of address."""
        then, otherwise = guard.then, guard.otherwise
        if type(then) is not Load or type(otherwise) is not Load or then.buffer != otherwise.buffer:
            return None
        distance = self.resolve(then.address - otherwise.address)
        if any(map(access.varies, distance.terms)):
            return None
        offset = self.b.select(holds, access.evaluate(self.b, distance), 0)
        address = otherwise.address + Index({Counter(offset, min(distance.low, 0), max(distance.high, 0)): 1})
        return self._read(then, address)

    def combine(self, fold: Fold, left: Sequence[Element], right: Sequence[Element]) -> list[Element]:
        if fold.region is not None:
            return elements.apply_region(self.b, fold.region, [*left, *right])
        if fold.held.is_compensated:
            return accumulators.add_compensated(fold.dtypes[0], left, right)
        assert fold.combiner
        return [elements.combine(self.b, fold.combiner, fold.dtypes[0], left[0], right[0])]

    def step(self, fold: Fold, held: Sequence[Element]) -> list[Element]:
        """Takes this point's input into the accumulators."""
        term, dtype = fold.inputs[0], fold.dtypes[-1]
        if fold.held.uses_fma and dtype in (dtypes.F32, dtypes.F64):
            if type(term) is Apply and isinstance(term.op, ops.Multiply):
                return [*held[:-1], self.b.multiply_add(*registers([*map(self.value, term.arguments), held[-1]]))]
        if fold.held.run_type:
            return [*held[:-1], elements.combine(self.b, "add", dtype, held[-1], self.value(term))]
        inputs = [self.value(node) for node in fold.inputs]
        if fold.step_region:
            return elements.apply_region(self.b, fold.step_region, [*held, *inputs])
        return self.combine(fold, held, inputs)

    def end_run(self, fold: Fold, held: Sequence[Element]) -> list[Element]:
        """Adds the current run to the sum, and begins another."""
        if not fold.held.run_type:
            return list(held)
        run = elements.convert(self.b, fold.held.run_type, fold.held.dtype, held[-1])
        return [*self.combine(fold, held[:-1], [run]), self.value(fold.starts[-1])]

    def _fold(self, fold: Fold) -> list[Element]:
        values = [self.value(start) for start in fold.starts]
        maps = [op for op in fold.region.ops if isinstance(op, ops.Map)] if fold.region else []
        is_costly = any(op.float_cycles >= ops.Exponential.float_cycles for op in maps)
        if fold.steps <= (UNROLLED_COSTLY_FOLD if is_costly else UNROLLED_FOLD):
            for place in itertools.product(*(range(axis.extent) for axis in fold.axes)):
                point = self.at({axis: ZERO + at for axis, at in zip(fold.axes, place, strict=True)})
                values = point.step(fold, values)
            return values

        def step(point: Point, carried: list[Reg]) -> list[Reg]:
            return registers(point.step(fold, assemble(fold.dtypes, carried)))

        carried = [self.b.splat(part, self.lanes) for part in registers(values)]
        return assemble(fold.dtypes, self._loop_over(fold.axes, carried, step))

    def _loop_over(
        self, axes: Sequence[indexing.Axis], carried: list[Reg], body: Callable[[Point, list[Reg]], list[Reg]]
    ) -> list[Reg]:
        if not axes:
            return body(self, carried)
        with self.b.loop(0, self.b.extent(axes[0].extent), carried=carried) as loop:
            loop.next = self.at({axes[0]: counter(loop.index, axes[0].extent)})._loop_over(axes[1:], loop.carried, body)
        return loop.results
