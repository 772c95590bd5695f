"""What a schedule produces: code, and how to launch it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from jax_keel.machine import splitting


@dataclass(frozen=True, eq=False)
class Code:
    """One LLVM function. Its name is a digest of its text, so equal functions are built once."""

    name: str
    definition: str
    # Of the intrinsics and other functions that it calls.
    declarations: frozenset[str]
    callees: tuple[Code, ...] = ()
    # It returns nothing. Such a callee does a part of its caller's work, and any other one serves a few elements.
    is_procedure: bool = False


class Packed(NamedTuple):
    """A copy of an operand in the kernel's own order. Equal keys mean equal copies of equal arrays."""

    operand: int
    key: int
    nbytes: int


@dataclass(frozen=True)
class Kernel:
    """`code` is `void f(buffers, extents, begin, end, worker scratch, cancel flag)`.

    The buffers are the fusion's operands and then its results. Chunks are independent of each other, and
    neither their number nor their order changes a bit. Scratch keeps its contents between a worker's calls within
    one launch, or else its first eight bytes are made negative.
    """

    code: Code
    extents: tuple[int, ...] = ()
    chunks: int = 1
    scratch_bytes: int = 0
    # (result, operand) pairs. The result must be the operand's memory, and the kernel changes part of it.
    # No other operand of the same launch may then be in that memory.
    updates: tuple[tuple[int, int], ...] = ()
    # (result, operand) pairs of equal size. The result may be given the operand's memory, if no other result or
    # operand of the same launch is in it.
    reuses: tuple[tuple[int, int], ...] = ()
    # Estimated time on one core. Infinite if it holds an unbounded loop.
    seconds: float = 0.0
    flops: int = 0
    # It holds a loop of unknown length, and so may be ended by the cancel flag.
    is_cancellable: bool = False
    # Two more buffers follow the results: this copy if the runtime has one, or else room that the chunks must fill with
    # it, if the runtime wants one. Each may be null.
    packed: Packed | None = None

    @property
    def grain(self) -> int:
        return splitting.grain(self.chunks, self.seconds)
