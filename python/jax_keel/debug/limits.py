"""What this machine can do at best, as measured once in a process with Keel's own simplest kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from jax_keel import _native
from jax_keel.bridge.request import Request
from jax_keel.config import Options
from jax_keel.driver import artifacts, loading, optimiser, session
from jax_keel.ir import ops
from jax_keel.ir.dtypes import F32, I32
from jax_keel.ir.graph import Type, Value
from jax_keel.ir.stablehlo.reader import Module
from jax_keel.ir.stablehlo.sources import SourceTable
from jax_keel.machine.target import host_target

_ORDER = 768
# Arrays that stay in the cores' own caches, in the shared one, and in none.
_WORKING_SETS = (1 << 19, 1 << 23, 1 << 27)
_RUNS = 6


@functools.cache
def flop_rate() -> float:
    """Of a product of large float32 matrices."""
    square = F32, (_ORDER, _ORDER)
    return 2 * _ORDER**3 / _least_seconds([square] * 2, lambda x, y: ops.dot_general(x, y, ((1,), (0,))))


def bandwidth(size: int) -> float:
    """Bytes a second, from the nearest memory that could hold so many."""
    return _bandwidth(next((x for x in _WORKING_SETS if size <= x), _WORKING_SETS[-1]))


@functools.cache
def _bandwidth(size: int) -> float:
    reading = _least_seconds([(I32, (64, size // 256))], lambda x: ops.reduce(x, [1], "maximum"))
    return size / min(reading, _least_seconds([(I32, (size // 8,))], ops.Negate.of))


def _least_seconds(types: Sequence[Type], function: Callable[..., Value]) -> float:
    module, request = Module("limit", ops.build(types, function), SourceTable(list)), Request(Options())
    compilation = session.Session(module, request, host_target())
    product = artifacts.assemble(session.plan(compilation), compilation.builds)
    program = loading.bind(product, request, module.sources)
    optimiser.wait()
    arrays = [_native.empty(x.nbytes).view(x.dtype.numpy) for x in (Value(*each) for each in types)]
    for array in arrays:
        np.copyto(array, 1)
    return min(sum(seconds for _, _, _, seconds, _ in program.run_timed(arrays)[1]) for _ in range(_RUNS))
