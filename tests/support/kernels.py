"""Runs a generated kernel without the runtime, on buffers that end at guard pages."""

import ctypes
import math
import mmap

import numpy as np

from jax_keel.driver import builds
from jax_keel.driver.interpretation import INTERPRETED
from jax_keel.driver.libraries import CHEAP
from jax_keel.machine.target import host_target

# Of the code that a light kernel starts on.
LOWEST_LEVEL = INTERPRETED if "avx2" in host_target().features else CHEAP

_FILL = 0xA5
SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2, *[ctypes.c_void_p] * 2)
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Guarded:
    """An array whose last byte is followed by a page that faults, and whose first is preceded by a known pattern."""

    def __init__(self, dtype, shape):
        dtype = np.dtype(getattr(dtype, "numpy", dtype))
        size, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
        usable = (size // page + 1) * page
        memory = np.frombuffer(mmap.mmap(-1, usable + 2 * page), np.uint8)
        inner = memory[page:-page]
        inner[:] = _FILL
        for guard in (0, page + usable):
            assert _mprotect(memory.ctypes.data + guard, page, 0) == 0
        self.address = memory.ctypes.data + page + usable - size
        self.margin = inner[: usable - size]
        self.array = inner[usable - size :].view(dtype).reshape(shape)


def run_kernel(kernel, inputs, output_types, target=None, filled=None, to_fill=None):
    """`output_types` are (dtype, shape) pairs, with Keel's or NumPy's dtypes. The inputs are left as they were.

    Chunks run in several ranges, last first. Outputs and scratch start as junk. A packed copy is `Guarded`.
    """
    built = builds.build([kernel], target or host_target())
    inputs = [np.asarray(array) for array in inputs]
    operands = [Guarded(array.dtype, array.shape) for array in inputs]
    for operand, array in zip(operands, inputs, strict=True):
        operand.array[...] = array
    results = [Guarded(dtype, shape) for dtype, shape in output_types]
    for result, operand in kernel.updates:
        results[result].array.reshape(-1).view(np.uint8)[:] = operands[operand].array.reshape(-1).view(np.uint8)
        operands[operand] = results[result]
    scratch = Guarded(np.uint8, (-(-kernel.scratch_bytes // 64) * 64,))
    extents = Guarded(np.int64, (len(kernel.extents),))
    extents.array[:] = kernel.extents
    packed = [copy.address if copy else 0 for copy in (filled, to_fill)]
    table = np.array([buffer.address for buffer in operands + results] + packed, np.uint64)
    cancel = np.zeros(1, np.int32)

    function = SIGNATURE(built.addresses[0])
    bounds = sorted({0, min(1, kernel.chunks), kernel.chunks // 2, kernel.chunks})
    for begin, end in reversed(list(zip(bounds, bounds[1:], strict=False))):
        scratch.array[:] = _FILL
        function(table.ctypes.data, extents.address, begin, end, scratch.address, cancel.ctypes.data)

    for buffer in [*operands, *results, scratch]:
        assert (buffer.margin == _FILL).all(), "the kernel wrote before the start of a buffer"
    for operand, array in zip(operands, inputs, strict=True):
        assert operand in results or operand.array.tobytes() == array.tobytes(), "the kernel wrote an input"
    return [result.array.copy() for result in results]
