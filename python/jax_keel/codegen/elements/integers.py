"""Integer maps. None traps: where StableHLO leaves a result open, it is stock XLA's."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from jax_keel.codegen import isa, types
from jax_keel.codegen.elements import floats
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import BOOL, F32, F64, I32, U32, U64

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA


def _with_signedness(x: Reg, signed: bool) -> Reg:
    return x.bitcast(types.integer(x.type.bits, signed=signed))


def _safe_divisor(x: Reg, y: Reg) -> Reg:
    """1 where dividing would trap. That gives the wanted quotient and remainder of INT_MIN / -1."""
    traps = y.eq(0)
    if x.type.is_signed and y.constant in (None, -1):
        traps |= x.eq(1 << (x.type.bits - 1)) & y.eq(-1)
    return x.builder.select(traps, 1, y)


def _is_divided_as_floats(x: Reg, y: Reg) -> bool:
    """No CPU divides vectors of integers, but a float that holds both gives the exact quotient.

    A constant divisor becomes a shift, or the upper half of a product, which vectors have up to 32 bits.
    """
    if max(x.lanes, y.lanes) == 1:
        return False
    return y.constant is None or (x.type.bits == 64 and int(abs(y.constant)).bit_count() > 1)


@floats.out_of_line
def _wide_quotient(x: Reg, y: Reg, divisor: float | None) -> Reg:
    return x // (y if divisor is None else divisor)


def _quotient_of_64_bits(x: Reg, y: Reg) -> Reg:
    """An integer that is small enough passes to and from F64 in the low bits of a larger number."""
    b, shifter = x.builder, 1.5 * 2.0**52
    offset = b.constant(F64, shifter).bitcast(x.type)
    top, bottom = ((z + offset).bitcast(F64) - shifter for z in (x, y))
    usual = (b.intrinsic("trunc", top / bottom) + shifter).bitcast(x.type) - offset
    half = x.type.is_signed << 50
    is_large = (((x + half) | (y + half)).bitcast(U64) >> 51).ne(0)
    return b.rarely(is_large, _wide_quotient(x, y, divisor=y.constant), b.unify(x, y), usual)


def _quotient(x: Reg, y: Reg) -> Reg:
    if not _is_divided_as_floats(x, y):
        return x // y
    if x.type.bits == 64:
        return _quotient_of_64_bits(x, y)
    if x.type.bits == 32:
        return (x.to(F64) / y.to(F64)).to(x.type)
    return (x.to(I32).to(F32) / y.to(I32).to(F32)).to(I32).to(x.type)


def divide(x: Reg, y: Reg) -> Reg:
    return x.builder.select(y.eq(0), -1, _quotient(x, _safe_divisor(x, y)))


def remainder(x: Reg, y: Reg) -> Reg:
    divisor = _safe_divisor(x, y)
    rest = x - _quotient(x, divisor) * divisor if _is_divided_as_floats(x, y) else x % divisor
    return x.builder.select(y.eq(0), x, rest)


def power(x: Reg, y: Reg) -> Reg:
    """By squaring. A negative power is 0, except of 1 and -1."""
    b = x.builder
    exponent = _with_signedness(y, False)
    lanes = max(x.lanes, y.lanes)

    def step(state: list[Reg]) -> list[Reg]:
        result, base, rest = state
        return [b.select((rest & 1).ne(0), result * base, result), base * base, rest >> 1]

    if y.type.is_signed:
        exponent = b.select(y < 0, exponent & 1, exponent)
    result = b.repeat([b.splat(x.like(1), lanes), x, exponent], lambda state: b.any(state[2].ne(0)), step)[0]
    return b.select((y < 0) & absolute(x).ne(1), 0, result) if y.type.is_signed else result


def absolute(x: Reg) -> Reg:
    return x.builder.intrinsic("abs", x, flags=[x.builder.constant(BOOL, 0)]) if x.type.is_signed else x


def sign(x: Reg) -> Reg:
    b = x.builder
    return b.minimum(b.maximum(x, -1) if x.type.is_signed else x, 1)


def _unsigned(x: Reg, width: int) -> Reg:
    """The `width` bits of an element, which may have been sign-extended to fill its register."""
    return _with_signedness(x, False) & ((1 << width) - 1)


def _shift(x: Reg, count: Reg, width: int, shift: Callable[[Reg, Reg], Reg]) -> Reg:
    count = _unsigned(count, width)
    if count.constant is not None and count.constant >= width:
        return x.like(0)
    return x.builder.select(count < width, shift(_unsigned(x, width), count), 0).bitcast(x.type)


def shift_left(x: Reg, count: Reg, width: int) -> Reg:
    return _shift(x, count, width, Reg.__lshift__)


def shift_right_logical(x: Reg, count: Reg, width: int) -> Reg:
    return _shift(x, count, width, Reg.__rshift__)


def shift_right_arithmetic(x: Reg, count: Reg, width: int) -> Reg:
    spare = x.type.bits - width
    extended = _with_signedness(x, True) << spare >> spare
    return (extended >> x.builder.minimum(_unsigned(count, width), width - 1)).bitcast(x.type)


def count_leading_zeros(x: Reg, width: int) -> Reg:
    count = x.builder.intrinsic("ctlz", _unsigned(x, width), flags=[x.builder.constant(BOOL, 0)])
    return (count - (x.type.bits - width)).bitcast(x.type)


def popcnt(x: Reg, width: int) -> Reg:
    return x.builder.intrinsic("ctpop", _unsigned(x, width)).bitcast(x.type)


def threefry2x32(key0: Reg, key1: Reg, x: Reg, y: Reg) -> list[Reg]:
    """The Threefry block cipher with 20 rounds (Salmon et al., 2011)."""
    keys = key0, key1, key0 ^ key1 ^ _THREEFRY_PARITY
    x, y = x + key0, y + key1
    if max(x.lanes, y.lanes) > 1:
        return _threefry_in_a_loop(keys, x, y)
    for group in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            x += y
            y = x ^ x.builder.intrinsic("fshl", y, y, rotation)
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return [x, y]


def _threefry_in_a_loop(keys: tuple[Reg, Reg, Reg], x: Reg, y: Reg) -> list[Reg]:
    """Vectors shift as fast by a count from memory as by a constant, and this is a quarter of the code to compile."""
    b, lanes = x.builder, max(x.lanes, y.lanes)
    rotations = np.array([_THREEFRY_ROTATIONS[group % 2] for group in range(5)], np.uint32)
    width = min(lanes, b.target.lanes(4))
    # A whole register of each count, which a shift can take straight from memory.
    table = b.table(np.stack([rotations, 32 - rotations], -1).repeat(width, -1))
    with b.loop(1, 6, carried=[b.splat(x, lanes), b.splat(y, lanes), *b.unify(*keys)]) as loop:
        x, y, *rotating = loop.carried
        row = b.offset(table, U32, (loop.index - 1) * (8 * width))
        for step in range(4):
            counts = [b.load(U32, b.offset(row, U32, (2 * step + k) * width), width, fixed=True) for k in (0, 1)]
            left, right = (b.shuffle(count, [lane % width for lane in range(lanes)]) for count in counts)
            x += y
            y = x ^ (b.intrinsic("fshl", y, y, left) if isa.has(b.target, "rotate") else y << left | y >> right)
        loop.next = [x + rotating[1], y + (rotating[2] + loop.index.to(U32)), *rotating[1:], rotating[0]]
    return loop.results[:2]
