"""The general schedule: any maps, views and folds as one nest of loops.

    for each row:                        the axes that no fold runs over, shared between threads
        for each stage:                  one sweep for each fold that needs the result of another
            for each point of the row:   maps, and one step of each fold
            the maps on the folds' results

`body` says what is computed, `loops` chooses the axes and the one that is vectorised, and `emit` writes the code.
`templates` remembers generic code, so that a new shape needs none written.
"""

from jax_keel.codegen.families.nest.body import Body
from jax_keel.codegen.families.nest.emit import emit
from jax_keel.codegen.families.nest.loops import choose_loops
from jax_keel.codegen.families.nest.templates import emit_generic
from jax_keel.codegen.families.nest.transposing import emit_transposing, find_crossing
from jax_keel.ir import ops
from jax_keel.ir.kernel import Kernel
from jax_keel.machine.target import Target


def schedule(fusion: ops.Fusion, target: Target, *, generic: bool = False, repeats: float = 1) -> Kernel:
    """`repeats` is how often one launch runs it."""
    body = Body(fusion)
    loops = choose_loops(body, target, generic, repeats)
    if loops.is_generic:
        return emit_generic(body, loops, target)
    if crossing := find_crossing(body, loops, target):
        return emit_transposing(body, loops, crossing, target)
    return emit(body, loops, target, generic=False)
