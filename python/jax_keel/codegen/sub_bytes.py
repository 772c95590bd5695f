"""Loads of elements that share bytes, the first lowest. None touches a byte that holds no wanted element."""

from __future__ import annotations

import functools
import itertools
import math
import operator

from jax_keel.codegen import access, elements
from jax_keel.codegen.builder import Builder, KernelBuilder
from jax_keel.codegen.index import ZERO, Index
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import F32, I32, U8, U32, Type, integer
from jax_keel.ir import dtypes
from jax_keel.ir.dtypes import DType, Kind


def load(b: KernelBuilder, dtype: DType, base: Reg, size: int, address: Index, mask: Reg | None) -> Reg:
    """As `access.load`, from an array of `size` elements that is packed and that the kernel does not write."""
    parts, each = access.spread(address), dtype.per_byte
    lanes = len(parts.pattern)
    if mask is not None or lanes < each or not parts.is_dense:
        (byte,) = elements.parts(access.load(b, dtypes.U8, base, -(-size // each), address // each, mask, fixed=True))
        shift, ones = access.evaluate(b, address % each).to(U32) * dtype.bits, (1 << dtype.bits) - 1
        return elements.decode(b, dtype, (byte.to(U32) >> shift & ones).to(elements.storage_type(dtype)))
    # Lanes that fill no vector come from one more, which overlaps the others.
    width = min(b.target.lanes(4), 1 << lanes.bit_length() - 1)
    runs = [_Run(b, dtype, base, parts.uniform, lanes // width * width)]
    runs += [_Run(b, dtype, base, parts.uniform + (lanes - width), width)] if lanes % width else []
    value = elements.decode(b, dtype, _joined([run.codes() for run in runs], lanes))
    if not dtype.is_integer:
        return value
    return elements.with_words(value, lambda type_: _joined([run.extended(type_) for run in runs], lanes))


def _joined(parts: list[Reg], lanes: int) -> Reg:
    """The first part, and as much of the last one's end as the lanes have room for."""
    b, first, last = parts[0].builder, parts[0], parts[-1]
    if first.lanes == lanes:
        return first
    ending = b.shuffle(last, [(last.lanes - lanes + first.lanes + n) % last.lanes for n in range(first.lanes)])
    return b.shuffle(first, range(lanes), ending)


def load_extended(b: Builder, dtype: DType, pointer: Reg, lanes: int) -> Reg:
    """Integers from the start of a byte on, as I32. `lanes` is a power of two."""
    type_, count = _words(dtype, lanes)
    return _as_integers(b, dtype, b.load(type_, pointer, count), lanes)


class _Run:
    """Neighbouring elements that would fill whole bytes. The first may lie anywhere in its byte."""

    def __init__(self, b: KernelBuilder, dtype: DType, base: Reg, first: Index, lanes: int) -> None:
        self.b, self.dtype, self.lanes, each = b, dtype, lanes, dtype.per_byte
        self.skipped_bits = access.evaluate(b, first % each * dtype.bits)
        # If the first element starts no byte, the last ones are in a second load, one byte on.
        ends = (0,) if first % each == ZERO else (0, each - 1)
        self.pointers = [access.advance(b, base, U8, (first + end) // each) for end in ends]

    def _loads(self, start: int, type_: Type, count: int) -> list[Reg]:
        b, offset = self.b, start // self.dtype.per_byte
        return [b.load(type_, b.offset(pointer, U8, offset), count, fixed=True) for pointer in self.pointers]

    def _read(self, start: int, type_: Type, count: int) -> Reg:
        """The elements from `start` on, moved to the start of a byte."""
        (low, *high), shift = self._loads(start, type_, count), self.skipped_bits.to(type_)
        return low >> shift | high[0] << (8 - shift & 7) if high else low

    def codes(self) -> Reg:
        """A byte for each, in the storage type."""
        bits, each = self.dtype.bits, self.dtype.per_byte
        wide = self._read(0, U8, self.lanes // each).to(integer(8 * each, signed=False))
        spread = functools.reduce(operator.or_, [wide << k * (8 - bits) for k in range(1, each)], wide)
        return spread.bitcast(elements.storage_type(self.dtype)) & (1 << bits) - 1

    def extended(self, type_: Type) -> Reg:
        """As I32 or F32."""
        b, lanes, width = self.b, self.lanes, math.gcd(self.lanes, self.b.target.lanes(4))
        widen = self._floats if type_ is F32 else self._integers
        vectors = [widen(start, width) for start in range(0, lanes, width)]
        while len(vectors) > 1:
            pairs = itertools.zip_longest(vectors[::2], vectors[1::2])
            vectors = [b.shuffle(left, range(2 * left.lanes), right) for left, right in pairs]
        return b.shuffle(vectors[0], range(lanes))

    def _integers(self, start: int, lanes: int) -> Reg:
        return _as_integers(self.b, self.dtype, self._read(start, *_words(self.dtype, lanes)), lanes)

    def _floats(self, start: int, lanes: int) -> Reg:
        """Each lane takes its byte of each load, and gives them the exponent at which its own element counts in ones.

        Subtracting the rest of that float is exact, and takes the place of two shifts and a conversion.
        """
        b, bits, each = self.b, self.dtype.bits, self.dtype.per_byte
        count, length = 32 // bits, lanes // each
        copies, *others = [b.splat(x, count) for x in self._loads(start, integer(8 * length, signed=False), 1)]
        if others:
            copies = b.shuffle(copies, [n + n % 2 * count for n in range(count)], others[0])
        # No byte leaves its 16, which is the cheap kind of shuffle.
        picks = [byte // 16 * 16 + byte // 4 // each + byte % 2 * length * len(others) for byte in range(4 * lanes)]
        spread = b.shuffle(copies.bitcast(U8), picks).bitcast(U32)
        shifts = b.vector(U32, [bits * (lane % each) for lane in range(lanes)]) + self.skipped_bits.to(U32)
        sign = b.constant(U32, (self.dtype.kind is Kind.SIGNED) << bits - 1)
        rest = 127 + 23 - shifts << 23 | sign << shifts
        return (spread & b.constant(U32, (1 << bits) - 1) << shifts ^ rest).bitcast(F32) - rest.bitcast(F32)


def _words(dtype: DType, lanes: int) -> tuple[Type, int]:
    """The type and the number of the fewest words of up to 32 bits that so many elements fill."""
    bits = min(lanes * dtype.bits, 32)
    return integer(bits, signed=False), lanes * dtype.bits // bits


def _as_integers(b: Builder, dtype: DType, words: Reg, lanes: int) -> Reg:
    """Each lane takes a whole word, and shifts its own element out."""
    each = lanes // words.lanes
    spread = b.shuffle(words.to(U32).bitcast(I32), [lane // each for lane in range(lanes)])
    shifts = [dtype.bits * (lane % each) for lane in range(lanes)]
    if dtype.kind is Kind.SIGNED:
        return spread << b.vector(I32, [32 - dtype.bits - shift for shift in shifts]) >> 32 - dtype.bits
    return spread >> b.vector(I32, shifts) & (1 << dtype.bits) - 1
