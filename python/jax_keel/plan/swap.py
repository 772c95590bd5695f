"""The calls that move a value to the launch's swap file and back. The handlers are in xla_ffi/handlers/swap.cc."""

from __future__ import annotations

import numpy as np

from jax_keel.ir import ops
from jax_keel.ir.dtypes import TOKEN
from jax_keel.ir.graph import Op, Source, Type, Value

# Each way, as measured on a virtual solid-state disk. Every write waits until the disk has it.
_LATENCY_SECONDS = 2e-4
_SECONDS_PER_BYTE = 2e-9
_PAGE_BYTES = 1 << 12
_TOKEN = (TOKEN, (0,))


def transfer_seconds(size: int) -> float:
    return _LATENCY_SECONDS + size * _SECONDS_PER_BYTE


class SwapFile:
    """Hands out the file's space. Each value has its own, in whole pages."""

    def __init__(self) -> None:
        self.size = 0

    def swap_out(self, value: Value) -> tuple[Op, Op]:
        """The call that starts the writing, and one that keeps `value` in memory until that has finished."""
        offset = self.size
        self.size += -(-value.nbytes // _PAGE_BYTES) * _PAGE_BYTES
        source = value.producer.source
        start = _transfer("keel_swap_out", value, _TOKEN, source, offset, value.nbytes)
        done = ops.CustomCall([start.result, value], [_TOKEN], [], source, call_target_name="keel_swap_done", seconds=0)
        return start, done

    def swap_in(self, done: Op) -> Op:
        token, value = done.operands
        assert isinstance(token.producer, ops.CustomCall)
        offset = token.producer.backend_config["offset"]
        return _transfer("keel_swap_in", done.result, value.type, done.source, offset, value.nbytes)


def _transfer(name: str, operand: Value, type: Type, source: Source | None, at: int, size: int) -> Op:
    call = ops.CustomCall([operand], [type], [], source, call_target_name=name, backend_config={"offset": np.int64(at)})
    call.background, call.seconds = True, transfer_seconds(size)
    return call
