"""XLA's random number generators as maps, which give the bits that stock XLA:CPU gives."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes

from jax_keel.ir import dtypes, ops
from jax_keel.ir.axes import Shape
from jax_keel.ir.dtypes import F32, F64, U32, U64, DType
from jax_keel.ir.graph import Value
from jax_keel.ir.rewrite import Replacement, rule, rules_in

# Philox-4x32-10, of Salmon, Moraes, Dror and Shaw.
_PHILOX_ROUNDS = 10
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


@rule(ops.RngBitGenerator)
def expand_bit_generator(op: ops.RngBitGenerator) -> Replacement:
    """The state is a key and then a counter. Philox's counter has two words: without a third, the key is the second."""
    (state,), (dtype, shape) = op.operands, op.results[1].type
    if state.dtype is not U64 or state.rank != 1 or state.size < 2:
        return None
    key, *counter = (ops.reshape(ops.slice_axis(state, 0, at, at + 1), ()) for at in range(state.size))
    if op.rng_algorithm == "THREE_FRY":
        bits, counter[0] = _threefry(key, counter[0], shape, dtype.bits == 64)
    else:
        bits, counter[:2] = _philox(key, (*counter, key)[:2], shape, dtype.bits == 64)
    words = [ops.reshape(word, (1,)) for word in (key, *counter)[: state.size]]
    narrowed = ops.convert(bits, dtypes.integer(dtype.bits, signed=False))
    return ops.concatenate(words, 0), ops.bitcast_convert(narrowed, dtype)


@rule(ops.Rng)
def expand_stateful_rng(op: ops.Rng) -> Value | None:
    """Uniform in [a, b), or normal with mean a and deviation b. Each run draws other numbers."""
    dtype, shape = op.result.type
    if not (dtype.is_float or dtype.is_integer):
        return None
    key = ops.CustomCall([], [(U64, ())], has_effect=True, call_target_name="keel_draw").result
    a, b = (ops.broadcast_in_dim(x, shape, ()) for x in op.operands[:2])

    def draw(stream: int) -> Value:
        return _threefry(key, ops.constant(stream << 63, U64), shape, wide=True)[0]

    if dtype.is_integer:
        low, high = ops.convert(a, U64), ops.convert(b, U64)
        return ops.convert(ops.Add.of(low, ops.Remainder.of(draw(0), ops.Subtract.of(high, low))), dtype)
    if op.rng_distribution == "UNIFORM":
        value = ops.Add.of(a, ops.Multiply.of(ops.Subtract.of(b, a), _fraction(draw(0), dtype)))
        return ops.select(ops.compare("LT", value, b), value, a)
    # Box and Muller.
    real = F64 if dtype is F64 else F32
    logarithm = ops.LogPlusOne.of(ops.Negate.of(_fraction(draw(0), real)))
    radius = ops.Sqrt.of(_with(ops.Multiply, logarithm, -2))
    normal = ops.Multiply.of(radius, ops.Cosine.of(_with(ops.Multiply, _fraction(draw(1), real), 2 * math.pi)))
    return ops.Add.of(a, ops.Multiply.of(b, ops.convert(normal, dtype)))


def _fraction(bits: Value, dtype: DType) -> Value:
    """In [0, 1)."""
    digits = ml_dtypes.finfo(dtype.numpy).nmant
    whole = ops.convert(_with(ops.ShiftRightLogical, bits, 64 - digits), F64)
    return ops.convert(_with(ops.Multiply, whole, 2.0**-digits), dtype)


def _with(kind: type[ops.Map], x: Value, number: float) -> Value:
    return kind.of(x, ops.splat_like(number, x))


def _halves(x: Value) -> list[Value]:
    return [ops.convert(x, U32), ops.convert(_with(ops.ShiftRightLogical, x, 32), U32)]


def _join(low: Value, high: Value) -> Value:
    return ops.Or.of(ops.convert(low, U64), _with(ops.ShiftLeft, ops.convert(high, U64), 32))


def _count_from(start: Value, count: int) -> Value:
    return ops.Add.of(ops.broadcast_in_dim(start, (count,), ()), ops.iota(U64, (count,), 0))


def _weave(parts: Sequence[Value], shape: Shape, axis: int) -> Value:
    """The parts, as arrays of this shape, take turns along an axis."""
    apart = (*shape[: axis + 1], 1, *shape[axis + 1 :])
    woven = ops.concatenate([ops.reshape(part, apart) for part in parts], axis + 1)
    return ops.reshape(woven, (*shape[:axis], shape[axis] * len(parts), *shape[axis + 1 :]))


def _threefry(key: Value, counter: Value, shape: Shape, wide: bool) -> tuple[Value, Value]:
    """Two 32-bit results are neighbours along the first axis of even length, or else the longest."""
    full = shape or (1,)
    axis = next((axis for axis, extent in enumerate(full) if extent % 2 == 0), full.index(max(full)))
    half = full if wide else (*full[:axis], -(-full[axis] // 2), *full[axis + 1 :])
    count = math.prod(half)
    keys = [ops.broadcast_in_dim(word, (count,), ()) for word in _halves(key)]
    words = ops.Threefry2x32([*keys, *_halves(_count_from(counter, count))]).results
    bits = _join(*words) if wide else ops.slice_axis(_weave(words, half, axis), axis, 0, full[axis])
    return ops.reshape(bits, shape), _with(ops.Add, counter, count)


def _philox(key: Value, counter: Sequence[Value], shape: Shape, wide: bool) -> tuple[Value, list[Value]]:
    size = math.prod(shape)
    count = -(-size // (2 if wide else 4))

    def with_carry(low: Value) -> list[Value]:
        start, high = (ops.broadcast_in_dim(word, low.shape, ()) for word in counter)
        return [low, ops.Add.of(high, ops.convert(ops.compare("LT", low, start), U64))]

    words = [half for word in with_carry(_count_from(counter[0], count)) for half in _halves(word)]
    keys = _halves(key)
    for _ in range(_PHILOX_ROUNDS):
        mixed = []
        for pair, round_key in enumerate(keys):
            word = ops.convert(words[2 - 2 * pair], U64)
            low, high = _halves(_with(ops.Multiply, word, _PHILOX_MULTIPLIERS[1 - pair]))
            keyed = ops.Xor.of(words[2 * pair + 1], ops.broadcast_in_dim(round_key, (count,), ()))
            mixed += [ops.Xor.of(high, keyed), low]
        words, keys = mixed, [_with(ops.Add, *pair) for pair in zip(keys, _PHILOX_KEY_STEPS, strict=True)]
    woven = _weave([_join(*words[:2]), _join(*words[2:])] if wide else words, (count,), 0)
    return ops.reshape(ops.slice_axis(woven, 0, 0, size), shape), with_carry(_with(ops.Add, counter[0], count))


RULES = rules_in(globals())
