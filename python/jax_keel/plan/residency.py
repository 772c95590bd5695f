"""Which temporaries are in memory while `eviction.py` plays a region through, and which had best leave."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from jax_keel.ir import ops
from jax_keel.ir.graph import Op, Value
from jax_keel.plan.swap import transfer_seconds
from jax_keel.plan.usage import Usage

# Values below this size, or below this part of the target, are not worth evicting.
_SMALL_BYTES = 1 << 12
_SMALL_SHARE = 1 / 1024
# A value that is read within this many ops, or this part of the region, is unlikely to be evicted first.
_SOON = 4
_SOON_SHARE = 1 / 32


@dataclass(frozen=True)
class Policy:
    recomputes: bool = True
    swaps: bool = False
    most_extra_seconds: float = math.inf


def is_repeatable(op: Op) -> bool:
    """Only a kernel is sure to give the same bits again, and to do nothing else."""
    return isinstance(op, ops.Fusion) and not op.has_effect


class Residency:
    """Values stay until their memory is wanted, also after their last read."""

    def __init__(self, usage: Usage, target: int, policy: Policy) -> None:
        self.usage, self.policy = usage, policy
        self.now = 0
        self.used = 0
        # The call after which each swapped value is in the file.
        self.on_disk: dict[Value, Op] = {}
        # The operands of the op that is about to run; and those of the ops that wait for it.
        self.locked: Counter[Value] = Counter()
        self.awaited: Counter[Value] = Counter()
        least = max(_SMALL_BYTES, target * _SMALL_SHARE)
        self._large = {value for value, size in usage.sizes.items() if size >= least}
        self._resident: dict[Value, None] = {}
        # Values that nothing will be recomputed through any more.
        self._forgotten: set[Value] = set()
        self._soon = max(_SOON, len(usage.ops) * _SOON_SHARE)

    def has(self, value: Value) -> bool:
        return value in self._resident or value not in self._large

    def is_lost(self, value: Value) -> bool:
        return not self.has(value) and value not in self.on_disk

    def add(self, value: Value) -> None:
        self.used += self.usage.sizes.get(value, 0)
        if value in self._large:
            self._resident[value] = None

    def remove(self, value: Value) -> None:
        self.used -= self.usage.sizes[value]
        del self._resident[value]

    def retire_operands(self, op: Op) -> None:
        """A small value is charged for until its last read. Keeping it for a recomputation counts as free."""
        for value in (*self.usage.operands[op], *op.results):
            is_small = value in self.usage.sizes and value not in self._large
            if is_small and self.usage.next_read(value, self.now + 1) == math.inf:
                self.used -= self.usage.sizes[value]

    def overwritable(self, op: Op) -> list[Value]:
        """Operands of the op that is about to run whose memory its results can take, one for each."""
        found: dict[Value, Value] = {}
        later = self.now + (op is self.usage.ops[self.now])
        for result, operand in self.usage.sharing[op]:
            is_unwanted = self.locked[operand] == 1 and self.awaited[operand] == 1
            if is_unwanted and self.usage.next_read(operand, later) == math.inf and operand not in found.values():
                found.setdefault(result, operand)
        return list(found.values())

    def choose_victim(self, overwritable: Sequence[Value], not_before: float) -> tuple[Value | None, bool]:
        """The value to evict, if any can be, and whether to swap it."""
        best: tuple[Value | None, bool] = None, False
        best_score = math.inf
        for value in list(self._resident):
            if self.locked[value] and value not in overwritable:
                continue
            read = math.inf if value in overwritable else self._next_read(value)
            dependants_seconds, needed = self._dependants(value)
            when = min(read, needed)
            if when == math.inf:
                return value, False
            if when < not_before:
                continue
            gain = self.usage.sizes[value] * (when - self.now + 0.1)
            seconds = swap_seconds = math.inf
            if value in self.on_disk:
                swap_seconds = transfer_seconds(value.nbytes)
            else:
                if self.policy.swaps and value not in overwritable:
                    swap_seconds = 2 * transfer_seconds(value.nbytes)
                seconds = dependants_seconds + self._recomputation(value, min(best_score * gain, swap_seconds))
            if (score := min(seconds, swap_seconds) / gain) < best_score:
                best, best_score = (value, swap_seconds < seconds), score
        return best

    def _next_read(self, value: Value) -> float:
        return self.now if self.awaited[value] else self.usage.next_read(value, self.now)

    def _recomputation(self, value: Value, limit: float) -> float:
        """The time to compute `value` from what else is at hand. Infinite if that cannot be done within `limit`."""
        usage = self.usage
        if not self.policy.recomputes:
            return math.inf
        seconds, needed, seen = 0.0, [value.producer], {value.producer}
        for op in needed:
            seconds += usage.seconds[op]
            if not is_repeatable(op) or seconds > limit:
                return math.inf
            for operand in usage.operands[op]:
                if self.has(operand) or operand.producer in seen:
                    continue
                if operand in self.on_disk:
                    seconds += transfer_seconds(operand.nbytes)
                elif operand in self._forgotten:
                    return math.inf
                else:
                    seen.add(operand.producer)
                    needed.append(operand.producer)
        return seconds

    def _dependants(self, value: Value) -> tuple[float, float]:
        """Of the lost values that would be recomputed from this one: their time, and when the first of them is read.

        Those that lead to nothing that is or may come to be lost are forgotten, which keeps later searches short.
        """
        usage = self.usage
        seconds, needed = 0.0, math.inf
        found, seen, may_matter = [value], {value}, False
        for parent in found:
            for position in usage.reads[parent]:
                op = usage.ops[position]
                if position > self.now or not isinstance(op, ops.Fusion):
                    continue
                for child in op.results:
                    if child in seen or child not in self._large or child in self._forgotten or child in self.on_disk:
                        continue
                    seen.add(child)
                    read = self._next_read(child)
                    if position == self.now or child in self._resident:
                        may_matter |= position == self.now or read > self.now + self._soon
                    else:
                        found.append(child)
                        needed = min(needed, read)
                        seconds += usage.seconds[op] if read < math.inf else 0.0
        if needed == math.inf and not may_matter:
            self._forgotten.update(found[1:])
        return seconds, needed
