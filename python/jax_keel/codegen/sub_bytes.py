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
    parts, each, ones = access.spread(address), dtype.per_byte, (1 << dtype.bits) - 1
    lanes = len(parts.pattern)
    if mask is not None or not lanes or not parts.is_dense or lanes % each:
        (byte,) = elements.parts(access.load(b, dtypes.U8, base, -(-size // each), address // each, mask, fixed=True))
        shift = access.evaluate(b, address % each).to(U32) * dtype.bits
        return elements.decode(b, dtype, (byte.to(U32) >> shift & ones).to(elements.storage_type(dtype)))
    run = _Run(b, dtype, base, parts.uniform)
    wide = run.read(0, U8, lanes // each).to(integer(8 * each, signed=False))
    spread = functools.reduce(operator.or_, [wide << k * (8 - dtype.bits) for k in range(1, each)], wide)
    value = elements.decode(b, dtype, spread.bitcast(elements.storage_type(dtype)) & ones)
    return elements.with_words(value, functools.partial(run.extended, lanes)) if dtype.is_integer else value


def load_extended(b: Builder, dtype: DType, pointer: Reg, lanes: int) -> Reg:
    """Integers from the start of a byte on, as I32. `lanes` is a power of two."""
    type_, count = _words(dtype, lanes)
    return _as_integers(b, dtype, b.load(type_, pointer, count), lanes)


class _Run:
    """Neighbouring elements, of which the first may lie anywhere in its byte."""

    def __init__(self, b: KernelBuilder, dtype: DType, base: Reg, first: Index) -> None:
        self.b, self.dtype, each = b, dtype, dtype.per_byte
        self.skipped = first % each
        self.is_aligned = self.skipped == ZERO
        self.low, self.high = (access.advance(b, base, U8, (first + extra) // each) for extra in (0, each - 1))

    def read(self, start: int, type_: Type, count: int) -> Reg:
        """The elements from `start` on, moved to the start of a byte. The last are in a second load, one byte on."""
        b, offset = self.b, start // self.dtype.per_byte
        low = b.load(type_, b.offset(self.low, U8, offset), count, fixed=True)
        if self.is_aligned:
            return low
        shift = access.evaluate(b, self.skipped).to(type_) * self.dtype.bits
        return low >> shift | b.load(type_, b.offset(self.high, U8, offset), count, fixed=True) << (8 - shift & 7)

    def extended(self, lanes: int, type_: Type) -> Reg:
        """As I32 or F32."""
        widen = _as_floats if type_ is F32 else _as_integers
        b, dtype, width = self.b, self.dtype, math.gcd(lanes, self.b.target.lanes(4))
        word, count = _words(dtype, width)
        if self.is_aligned:
            pieces = [self.read(start, word, count) for start in range(0, lanes, width)]
        else:
            # Moving all the words at once takes no longer than moving those of one vector.
            words = self.read(0, word, lanes // width * count)
            pieces = [b.shuffle(words, range(first, first + count)) for first in range(0, words.lanes, count)]
        vectors = [widen(b, dtype, piece, width) for piece in pieces]
        while len(vectors) > 1:
            pairs = itertools.zip_longest(vectors[::2], vectors[1::2])
            vectors = [b.shuffle(left, range(2 * left.lanes), right) for left, right in pairs]
        return b.shuffle(vectors[0], range(lanes))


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


def _as_floats(b: Builder, dtype: DType, words: Reg, lanes: int) -> Reg:
    """Each lane takes a byte, and gives it the exponent at which its own element counts in ones.

    Subtracting the rest of that float is exact, and takes the place of two shifts and a conversion.
    """
    each, bias = dtype.per_byte, (dtype.kind is Kind.SIGNED) << dtype.bits - 1
    whole = words.bitcast(integer(lanes * dtype.bits, signed=False))
    copies = b.splat(whole, 32 // dtype.bits).bitcast(U8)
    # No byte leaves its 16, which is the cheap kind of shuffle.
    spread = b.shuffle(copies, [byte // 16 * 16 + byte // 4 // each for byte in range(4 * lanes)]).bitcast(U32)
    shifts = [dtype.bits * (lane % each) for lane in range(lanes)]
    fields = spread & b.vector(U32, [(1 << dtype.bits) - 1 << shift for shift in shifts])
    floats = fields ^ b.vector(U32, [(127 + 23 - shift) << 23 | bias << shift for shift in shifts])
    return floats.bitcast(F32) - b.vector(F32, [2.0 ** (23 - shift) + bias for shift in shifts])
