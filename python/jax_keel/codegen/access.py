"""Loads and stores at indices whose atoms are all in registers: the cheapest form that is safe for each."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from jax_keel.codegen import elements
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.elements import Element
from jax_keel.codegen.index import Atom, Index, Quotient
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.pairs import gather_pairs, load_pairs, store_pairs
from jax_keel.codegen.types import BOOL, I32, I64, U32, U64, Type
from jax_keel.ir.dtypes import DType

# Lanes that lie within this many vectors' worth of memory are moved by whole vectors and a shuffle.
SHUFFLE_SPAN = 4


class Counter(Atom):
    """An index that a register holds: an I64 scalar, or a vector of I32 or I64."""

    __slots__ = ("register",)

    def __init__(self, register: Reg, low: int, high: int) -> None:
        super().__init__(low, high)
        self.register = register


class Lane(Atom):
    """The number of the lane."""

    __slots__ = ()


@dataclass(slots=True)
class Spread:
    """An index, taken apart by how it differs between lanes."""

    uniform: Index
    # What each lane adds that is known while compiling; empty for nothing.
    pattern: list[int]
    # What each lane adds that only the running kernel knows.
    varying: Index

    @property
    def is_dense(self) -> bool:
        return not self.varying.terms and self.pattern == list(range(len(self.pattern)))


def varies(atom: Atom) -> bool:
    if type(atom) is Counter:
        return atom.register.lanes > 1
    return any(map(varies, atom.dividend.terms)) if type(atom) is Quotient else True


def _pattern(atom: Atom) -> list[int] | None:
    if type(atom) is Lane:
        return list(range(atom.high + 1))
    if type(atom) is Quotient:
        inner = spread(atom.dividend)
        if inner.pattern and not inner.uniform.terms and not inner.varying.terms:
            return [(inner.uniform.constant + x) // atom.divisor for x in inner.pattern]
    return None


def spread(index: Index) -> Spread:
    uniform: dict[Atom, int] = {}
    varying: dict[Atom, int] = {}
    pattern: list[int] = []
    for atom, coefficient in index.terms.items():
        if not varies(atom):
            uniform[atom] = coefficient
        elif known := _pattern(atom):
            pattern = [x + coefficient * y for x, y in zip(pattern or [0] * len(known), known, strict=True)]
        else:
            varying[atom] = coefficient
    return Spread(Index(uniform, index.constant), pattern, Index(varying))


def _atom(b: KernelBuilder, atom: Atom) -> Reg:
    if type(atom) is Counter:
        return atom.register
    if type(atom) is Quotient:
        dividend = evaluate(b, atom.dividend)
        return (dividend.bitcast(U32 if dividend.type is I32 else U64) // atom.divisor).bitcast(dividend.type)
    return b.lane_numbers(atom.high + 1)


def _products(b: KernelBuilder, index: Index, type_: Type) -> list[Reg]:
    """The terms, outermost loop's first, so that their partial sums are hoisted."""
    products = [_atom(b, atom).to(type_) * b.extent(c).to(type_) for atom, c in index.terms.items()]
    return sorted(products, key=lambda product: (product.lanes, product.block.depth))


def evaluate(b: KernelBuilder, index: Index) -> Reg:
    """An I64 scalar if all lanes agree. Otherwise a vector, of I32 where that has room to spare."""
    narrow = any(map(varies, index.terms)) and index.low > -(1 << 30) and index.high < 1 << 30
    type_ = I32 if narrow else I64
    return sum(_products(b, index, type_), b.extent(index.constant).to(type_))


def advance(b: KernelBuilder, pointer: Reg, type_: Type, index: Index) -> Reg:
    for product in _products(b, index, I64):
        pointer = b.offset(pointer, type_, product)
    return b.offset(pointer, type_, b.extent(index.constant))


def _pointers(b: KernelBuilder, base: Reg, type_: Type, address: Index, parts: Spread) -> Reg:
    return b.offset(advance(b, base, type_, parts.uniform), type_, evaluate(b, address - parts.uniform))


def _lane_pointers(b: KernelBuilder, base: Reg, type_: Type, address: Index) -> list[Reg]:
    """One for each lane. Moving lanes one by one is up to twice as fast as AVX-512's gathers and scatters."""
    parts = spread(address)
    first = advance(b, base, type_, parts.uniform)
    if not parts.varying.terms:
        return [b.offset(first, type_, offset) for offset in parts.pattern]
    # LLVM would take a vector of whole addresses apart, and do so again for each array that an index serves.
    offsets = evaluate(b, address - parts.uniform)
    # Never two at once, as the halves of a 64-bit lane: LLVM 22.1 can drop the mask that takes them apart.
    return [b.offset(first, type_, b.extract(offsets, lane).to(I64)) for lane in range(offsets.lanes)]


def _shuffle_width(b: KernelBuilder, parts: Spread) -> int:
    """The lanes of a vector that covers the pattern, or 0 if it is too sparse."""
    if parts.varying.terms or b.generic:
        return 0
    span = max(parts.pattern) - min(parts.pattern) + 1
    if 1 < span < len(parts.pattern):
        return span
    return -(-span // len(parts.pattern)) * len(parts.pattern) if span <= SHUFFLE_SPAN * len(parts.pattern) else 0


def _is_scattered(b: KernelBuilder, parts: Spread) -> bool:
    """Whether the lanes are best moved one by one."""
    return bool(parts.pattern or parts.varying.terms) and not b.generic and not _shuffle_width(b, parts)


def _load(b: KernelBuilder, type_: Type, base: Reg, size: int, address: Index, mask: Reg | None, fixed: bool) -> Reg:
    parts = spread(address)
    lanes = len(parts.pattern)
    if not lanes and not parts.varying.terms:
        if mask is not None and (address.low < 0 or address.high >= size):
            # It may be that no lane wants this element, and then the address means nothing.
            safe = b.minimum(evaluate(b, address).bitcast(U64), b.extent(size - 1).bitcast(U64))
            return b.load(type_, b.offset(base, type_, safe), fixed=fixed)
        return b.load(type_, advance(b, base, type_, address), fixed=fixed)
    if parts.is_dense:
        return b.load(type_, advance(b, base, type_, parts.uniform), lanes, mask, fixed=fixed)
    if width := _shuffle_width(b, parts):
        lowest = min(parts.pattern)
        first = parts.uniform + lowest
        inside: Reg | None = None
        if first.low < 0 or first.high + width > size:
            if mask is None:
                inside = b.first_lanes(max(parts.pattern) - lowest + 1, width)
            else:
                # Under a mask that it does not know, LLVM loads any other number of lanes one by one.
                start, width = evaluate(b, first), 1 << (width - 1).bit_length()
                inside = b.first_lanes(size - start, width)
                if first.low < 0:
                    inside &= ~b.first_lanes(0 - start, width)
        wide = b.load(type_, advance(b, base, type_, first), width, inside, fixed=fixed)
        return b.shuffle(wide, [offset - lowest for offset in parts.pattern])
    if mask is None and not b.generic:
        return b.pack([b.load(type_, at, fixed=fixed) for at in _lane_pointers(b, base, type_, address)])
    return b.load(type_, _pointers(b, base, type_, address, parts), mask=mask, fixed=fixed)


def _store_dense(b: KernelBuilder, value: Reg, pointer: Reg, mask: Reg | None) -> None:
    if mask is None or b.target.cheap_masks:
        b.store(value, pointer, mask)
        return

    def store_under(lanes: Reg | None) -> list[Reg]:
        b.store(value, pointer, lanes)
        return []

    b.choose(b.any(~mask), lambda: store_under(mask), lambda: store_under(None))


def _store(b: KernelBuilder, value: Reg, base: Reg, address: Index, mask: Reg | None) -> None:
    parts, type_ = spread(address), value.type
    lanes = len(parts.pattern)
    if parts.is_dense:
        _store_dense(b, b.splat(value, lanes or 1), advance(b, base, type_, parts.uniform), mask)
    elif b.target.cheap_masks and (width := _shuffle_width(b, parts)):
        lowest = min(parts.pattern)
        lane_at = {offset - lowest: lane for lane, offset in enumerate(parts.pattern)}
        wide = b.shuffle(b.splat(value, lanes), [lane_at.get(offset, -1) for offset in range(width)])
        if mask is None:
            wanted = b.vector(BOOL, [offset in lane_at for offset in range(width)])
        else:
            nothing = b.splat(b.constant(BOOL, 0), lanes)
            wanted = b.shuffle(mask, [lane_at.get(offset, lanes) for offset in range(width)], nothing)
        b.store(wide, advance(b, base, type_, parts.uniform + lowest), wanted)
    elif mask is None and not parts.varying.terms and not b.generic:
        for lane, pointer in enumerate(_lane_pointers(b, base, type_, address)):
            b.store(b.extract(value, lane), pointer)
    else:
        b.store(value, _pointers(b, base, type_, address, parts), mask)


def load(
    b: KernelBuilder, dtype: DType, base: Reg, size: int, address: Index, mask: Reg | None, *, fixed: bool
) -> Element:
    """Never touches memory outside the `size` elements at `base`. Lanes that are masked off hold anything."""
    type_ = elements.storage_type(dtype)
    if dtype.is_complex:
        # Never under a shuffled mask: if that is constant, LLVM 22.1 can read a vector whose lanes are all off.
        if mask is None and (parts := spread(address)).pattern and parts.is_dense:
            first = advance(b, base, type_, parts.uniform * 2)
            return elements.assemble(dtype, load_pairs(b, type_, first, len(parts.pattern), fixed))
        if mask is None and _is_scattered(b, spread(address * 2)):
            return elements.assemble(dtype, gather_pairs(b, type_, _lane_pointers(b, base, type_, address * 2), fixed))
        halves = [_load(b, type_, base, 2 * size, address * 2 + half, mask, fixed) for half in (0, 1)]
        return elements.assemble(dtype, halves)
    return elements.decode(b, dtype, _load(b, type_, base, size, address, mask, fixed))


def store(b: KernelBuilder, dtype: DType, value: Element, base: Reg, address: Index, mask: Reg | None) -> None:
    if isinstance(value, Reg):
        _store(b, elements.encode(b, dtype, value), base, address, mask)
        return
    parts = spread(address)
    if parts.pattern and parts.is_dense:
        store_pairs(b, value, advance(b, base, value.real.type, parts.uniform * 2), len(parts.pattern), mask)
    else:
        for half, part in enumerate(value):
            _store(b, part, base, address * 2 + half, mask)


def store_interleaved(
    b: KernelBuilder, dtype: DType, values: Sequence[Element], base: Reg, addresses: Sequence[Index], mask: Reg | None
) -> None:
    """Several stores under one mask: as one, if together their lanes cover a stretch of memory."""
    parts = [spread(address) for address in addresses]
    first = parts[0]
    lanes = len(first.pattern)
    source = {
        part.uniform.constant + offset: position * lanes + lane
        for position, part in enumerate(parts)
        for lane, offset in enumerate(part.pattern)
        if part.uniform.terms == first.uniform.terms and not part.varying.terms
    }
    covers = len(source) == len(values) * lanes > 0 and max(source) - min(source) + 1 == len(source)
    if dtype.is_complex or first.is_dense or not covers:
        for value, address in zip(values, addresses, strict=True):
            store(b, dtype, value, base, address, mask)
        return
    vectors = [b.splat(elements.encode(b, dtype, elements.parts(value)[0]), lanes) for value in values]
    # Each goes in once. LLVM 22.1 can abort on a shuffle of one vector's copies.
    names, distinct = [x.name for x in vectors], {x.name: x for x in vectors}
    starts, vectors = [list(distinct).index(name) * lanes for name in names], list(distinct.values())
    while len(vectors) > 1:
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2])
        vectors = [b.shuffle(left, range(2 * left.lanes), right) for left, right in pairs]
    picks = [starts[source[offset] // lanes] + source[offset] % lanes for offset in sorted(source)]
    interleaved = b.shuffle(vectors[0], picks)
    pointer = advance(b, base, interleaved.type, Index(first.uniform.terms, min(source)))
    _store_dense(b, interleaved, pointer, None if mask is None else b.shuffle(mask, [pick % lanes for pick in picks]))
