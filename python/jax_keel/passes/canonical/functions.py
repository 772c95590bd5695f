"""Lets a block that a program calls many times go through the stages once.

Most functions are small, and must be inlined to fuse with what is round them. A block, such as a jitted layer, takes
arrays that are in memory anyway and gives one that goes to the next block. So its calls stay, the session takes its
function through the stages beside the program, and `splice` then puts the kernels in the place of each call.

Calls within control flow are always inlined, so that what a loop does not change can be lifted out of it.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from jax_keel.ir import ops
from jax_keel.ir.decisions import Declined
from jax_keel.ir.editing import remove_dead
from jax_keel.ir.graph import PARAMETER, Graph, Op, Uses, Value
from jax_keel.passes.canonical.inline import inline

# Fewer calls, or fewer ops in all of them, compile quickly enough.
LEAST_CALLS, LEAST_OPS_IN_ALL = 8, 1000
# A function without a fold is no kernel by itself unless it has this many ops.
LEAST_OPS = 64
# An array of up to this many elements crosses a call's border for nothing.
FREE_ELEMENTS = 1


class _Contents(NamedTuple):
    """Of a function with all that it calls."""

    ops: int
    folds: int
    products: int


def inline_all_but_blocks(graph: Graph) -> dict[Graph, int]:
    """Gives the functions whose calls have stayed, with how many. They are copies, and hold no calls themselves."""
    if not any(isinstance(op, ops.Call) for op in graph.ops):
        inline(graph)
        return {}
    contents: dict[Graph, _Contents] = {}
    repeated = [function for function, count in _count_calls(graph).items() if count >= LEAST_CALLS]
    candidates = {function for function in repeated if _is_large(_measure(function, contents))}
    while True:
        inline(graph, kept=candidates)
        calls: dict[Graph, list[ops.Call]] = {}
        for op in graph.ops if candidates else ():
            if isinstance(op, ops.Call):
                calls.setdefault(op.callee, []).append(op)
        uses = graph.uses() if calls else None
        refused = {x for x, own in calls.items() if uses is not None and not _is_block(own, contents[x], uses)}
        if not refused:
            break
        candidates -= refused
    blocks = {}
    for function, own in calls.items():
        blocks[block := inline(function.copy(), spare=True)] = len(own)
        for call in own:
            call.callee = block
    return blocks


def splice(graph: Graph) -> Graph:
    """Replaces each call by the kernels of its function."""
    if any(isinstance(op, ops.Call) for op in graph.ops):
        remove_dead(inline(graph, merge=False, spare=True))
    return graph


def _count_calls(graph: Graph) -> Counter[Graph]:
    """How often each function would be inlined outside control flow."""
    counts: Counter[Graph] = Counter()
    level = Counter([graph])
    while level:
        following: Counter[Graph] = Counter()
        for function, count in level.items():
            for op in function.ops:
                if type(op) is ops.Call:
                    following[op.callee] += count
        counts.update(level := following)
    return counts


def _measure(function: Graph, known: dict[Graph, _Contents]) -> _Contents:
    if function not in known:
        rows = [
            _measure(op.callee, known)
            if isinstance(op, ops.Call)
            else (1, isinstance(op, ops.Reduce), isinstance(op, (ops.Dot, ops.Convolution)))
            for op in function.walk()
        ]
        known[function] = _Contents(*map(sum, zip((0, 0, 0), *rows, strict=True)))
    return known[function]


def _is_large(contents: _Contents) -> bool:
    return contents.ops >= LEAST_OPS or contents.folds + contents.products > 0


def _is_block(calls: list[ops.Call], contents: _Contents, uses: Uses) -> bool:
    """Each two products bear one array that must go through memory for the call's sake, or one more result."""
    first, allowance = calls[0], contents.products // 2
    if len(calls) < LEAST_CALLS or len(calls) * contents.ops < LEAST_OPS_IN_ALL:
        return False
    if first.has_effect or not all(x.size for x in (*first.operands, *first.results)):
        return False
    if any(isinstance(x.producer, ops.Constant) and _is_array(x) for call in calls for x in call.operands):
        reason = "it takes a constant, which each call may store in its own way"
    elif sum(map(_is_array, first.results)) > max(allowance, 1):
        reason = "it has many results, which their readers may compute again"
    # The first and the last call have other neighbours.
    elif sum([_crossings(call, len(calls), uses) for call in calls]) > (allowance + 0.25) * len(calls):
        reason = "its operands or its results can fuse with the ops round it"
    else:
        return True
    Declined(f"one compilation of {first.function_name}", reason).note(first)
    return False


def _is_array(x: Value) -> bool:
    return x.size > FREE_ELEMENTS


def _crossings(call: Op, calls: int, uses: Uses) -> int:
    """The arrays that only the call's border keeps from fusing."""
    taken = [x for x in call.operands if _is_array(x) and not _is_in_memory(x) and 2 * len(uses[x]) < calls]
    given = [x for x in call.results if _is_array(x) and not all(isinstance(op, ops.Call) for op in uses[x])]
    return len(taken) + len(given)


def _is_in_memory(x: Value) -> bool:
    """An argument, a call's result, or some rows of one, as a layer's part of stacked weights is."""
    while isinstance(op := x.producer, ops.Reshape) or (isinstance(op, ops.Slice) and _takes_rows(op)):
        x = op.operand
    return op is PARAMETER or isinstance(op, ops.Call)


def _takes_rows(op: ops.Slice) -> bool:
    return op.result.shape[1:] == op.operand.shape[1:] and max(op.strides, default=1) == 1
