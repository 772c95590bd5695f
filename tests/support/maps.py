"""Runs maps as kernels, and measures errors."""

import dataclasses

import numpy as np

from jax_keel.codegen import elements
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.ir import dtypes
from jax_keel.ir.graph import Op, Value
from jax_keel.machine.target import SSE2, host_target
from support.compare import assert_agrees
from support.kernels import run_kernel

HOST = host_target()
WIDE = dataclasses.replace(HOST, vector_bytes=64, cheap_masks=True)
WITHOUT_FMA = SSE2 if HOST.architecture == "x86_64" else HOST


def scalar_op(name, operands, *results, **attributes):
    """`operands` and `results` are NumPy dtypes."""
    values = [Value(dtypes.from_numpy(np.dtype(dtype)), ()) for dtype in operands]
    return Op.named[name](values, [(dtypes.from_numpy(np.dtype(dtype)), ()) for dtype in results], **attributes)


def map_kernel(ops, size, lanes, target=HOST):
    """Applies each op to the leading operands. The buffers are the operands, then all results."""
    b = KernelBuilder(target)
    types = [operand.dtype for operand in max(ops, key=lambda op: len(op.operands)).operands]
    with b.loop(0, size, lanes) as loop:

        def address(position, dtype):
            return b.offset(b.buffer(position), elements.storage_type(dtype), loop.index * (1 + dtype.is_complex))

        def load(position, dtype):
            stored = b.load(elements.storage_type(dtype), address(position, dtype), lanes * (1 + dtype.is_complex))
            if dtype.is_complex:
                return elements.Complex(*(b.shuffle(stored, range(half, 2 * lanes, 2)) for half in (0, 1)))
            return elements.decode(b, dtype, stored)

        arguments = [load(position, dtype) for position, dtype in enumerate(types)]
        position = len(arguments)
        for op in ops:
            values = elements.apply(b, op, arguments[: len(op.operands)], only_here=getattr(op, "only_here", False))
            for result, value in zip(op.results, values, strict=True):
                if result.dtype.is_complex:
                    real, imag = (b.splat(part, lanes) for part in value)
                    stored = b.shuffle(real, [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)], imag)
                else:
                    stored = b.splat(elements.encode(b, result.dtype, value), lanes)
                b.store(stored, address(position, result.dtype))
                position += 1
    return b.kernel()


def run_maps(ops, arrays, lanes=8, target=HOST):
    size = len(arrays[0])
    padded = -(-size // lanes) * lanes
    types = [(result.dtype, (padded,)) for op in ops for result in op.results]
    kernel = map_kernel(ops, padded, lanes, target)
    return [x[:size] for x in run_kernel(kernel, [np.resize(x, padded) for x in arrays], types, target)]


def run_map(name, *arrays, lanes=8, target=HOST, dtype=None, **attributes):
    op = scalar_op(name, [x.dtype for x in arrays], dtype or arrays[-1].dtype, **attributes)
    return run_maps([op], arrays, lanes, target)[0]


def all_pairs(values):
    return [x.reshape(-1) for x in np.meshgrid(values, values)]


def assert_identical(actual, expected, label=""):
    assert_agrees(actual, np.broadcast_to(expected, actual.shape), label=label)


def ulp_errors(actual, exact):
    """Against a result of higher precision. A subnormal result may be flushed to zero."""
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        spacing = np.spacing(np.minimum(np.abs(rounded), info.max * 0.75)).astype(exact.dtype)
        errors = np.nan_to_num(np.abs(actual - exact) / spacing, nan=np.inf)
        is_same = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
        is_flushed = (np.abs(exact) < info.tiny) & (np.abs(actual) <= info.tiny)
        errors = np.where(is_same | is_flushed, 0, errors)
        return np.where((exact == 0) & (np.signbit(actual) != np.signbit(exact)), np.inf, errors)
