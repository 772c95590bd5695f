"""The program behind `sink`: a traced `while` that takes its batches from a data queue and gives it its outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_keel import _native
from jax_keel.api.sink.arrays import Leaf, Signature, State, is_array_like, unwrap
from jax_keel.api.sink.queue_calls import QueueCalls
from jax_keel.bridge import tracing
from jax_keel.driver import session
from jax_keel.errors import KeelError


class Control(NamedTuple):
    """Three int32 scalars that tell a step where it is."""

    # Steps finished in this launch.
    cur_loop: jax.Array
    # Steps started in this launch: `cur_loop + 1` inside a step.
    next_loop: jax.Array
    # Launches before this one.
    epoch: jax.Array


Step = Callable[[Any, Any, Control], tuple[Any, Any]]


@dataclass(frozen=True)
class SunkProgram:
    """Its arguments are a token for each ordered effect, the control scalars, the state and the queue's key.

    All but the key are its results too, and it runs with each result in its argument's memory.
    """

    program: _native.Program
    tokens: int
    output: Signature


class _NumbersChanged(Exception):
    """The step has changed static leaves that can be arrays instead. The argument lists their positions."""


def compile_loop(step: Step, state: State, batch: Signature) -> SunkProgram:
    while True:
        try:
            return _compile_loop(step, state, batch)
        except _NumbersChanged as changed:
            for position in changed.args[0]:
                del state.static[position]


def _compile_loop(step: Step, state: State, batch: Signature) -> SunkProgram:
    outputs: list[Signature] = []
    replicated = None if state.mesh is None else NamedSharding(state.mesh, PartitionSpec())

    def launch(control: Control, arrays: list[jax.Array], key: jax.Array) -> tuple[Control, list[jax.Array]]:
        queue = QueueCalls(key, state.mesh)

        def has_batch(carry: tuple[Control, list[jax.Array]]) -> jax.Array:
            return queue.await_batch(carry[0].cur_loop)

        def body(carry: tuple[Control, list[jax.Array]]) -> tuple[Control, list[jax.Array]]:
            control = carry[0]._replace(next_loop=carry[0].next_loop + 1)
            leaves = []
            for x, leaf in zip(queue.dequeue(batch.leaves), batch.leaves, strict=True):
                x = _weakened(x) if leaf.weak_type else x
                leaves.append(x if leaf.sharding else _sharded(x, state.mesh))
            before = state.wrap(list(map(_placed, carry[1], state.shardings)))
            after, output = _pair(step(before, batch.wrap(leaves), control))
            _check_state(before, after, state.static)
            emitted = [unwrap(jnp.asarray(x)) for x in jax.tree.leaves(output)]
            outputs.append(Signature(jax.tree.structure(output), tuple(leaf for _, leaf in emitted)))
            one = queue.emit([_placed(x, replicated) for x, _ in emitted])
            control = control._replace(cur_loop=control.cur_loop + one)
            pairs = enumerate(zip(carry[1], jax.tree.leaves(after), strict=True))
            arrays = [old if at in state.static else unwrap(jnp.asarray(new))[0] for at, (old, new) in pairs]
            return control, list(map(_placed, arrays, state.shardings))

        return jax.lax.while_loop(has_batch, body, (control, arrays))

    launch.__name__ = f"sunk_{getattr(step, '__name__', 'step')}"
    counter, key = (Leaf(np.dtype(dtype), ()).struct(replicated) for dtype in (np.int32, np.uint32))
    arrays = [leaf.struct(sharding) for leaf, sharding in zip(state.signature.leaves, state.shardings, strict=True)]
    jitted = jax.jit(launch, donate_argnums=(0, 1), keep_unused=True, out_shardings=(replicated, state.shardings))
    with jax.set_mesh(state.mesh) if state.mesh else contextlib.nullcontext():
        arguments = Control._make([counter] * 3), arrays, key
        if any(isinstance(constant, jax.Ref) for constant in jitted.trace(*arguments).jaxpr.consts):
            raise KeelError("A sunk step cannot close over a jax.Ref. Put its value in the state.")
        code, lowered = tracing.lower(jitted, *arguments)
    size = state.mesh.size if state.mesh else 1
    if (wanted := lowered.compiler_ir().operation.attributes["mhlo.num_partitions"].value) != size:
        raise KeelError(
            f"The sunk step uses a mesh of {wanted} devices, but its state is not on that mesh. "
            "Move the state there with jax.device_put."
        )
    local = session.localise(session.Bytecode(code, wanted, processes=state.roster[1]))
    program = session.compile_module(local.code).program
    return SunkProgram(program, len(program.donors) - len(Control._fields) - len(arrays), outputs[-1])


def _placed(array: jax.Array, sharding: NamedSharding | None) -> jax.Array:
    if sharding is None:
        return array
    if not (explicit := set(sharding.mesh.explicit_axes)):
        return jax.lax.with_sharding_constraint(array, sharding)
    # The other axes of such a mesh are no part of an array's type, and are left to the compiler.
    cuts = [[cut] if isinstance(cut, str) else cut or () for cut in sharding.spec]
    spec = PartitionSpec(*[tuple(axis for axis in cut if axis in explicit) or None for cut in cuts])
    return jax.sharding.reshard(array, NamedSharding(sharding.mesh, spec))


def _sharded(array: jax.Array, mesh: Mesh | None) -> jax.Array:
    """A batch's rows are shared out along the mesh's first axis, if they go evenly."""
    if mesh is None or array.ndim == 0 or len(array) % mesh.axis_sizes[0]:
        return array
    return _placed(array, NamedSharding(mesh, PartitionSpec(mesh.axis_names[0])))


def _weakened(array: jax.Array) -> jax.Array:
    """As `jax.jit` would see a Python number."""
    return jax.lax.convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def _pair(returned: Any) -> tuple[Any, Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise KeelError(
            f"A sunk step must return (state, output), but this one returns {jax.tree.structure(returned)}. "
            "If there is no output, return (state, None)."
        )
    return returned[0], returned[1]


def _check_state(before: Any, after: Any, static: Mapping[int, Any]) -> None:
    old, new = ({jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(y)} for y in (before, after))
    advice = "The state is updated in place, so a step must return it as it got it."
    if jax.tree.structure(before) != jax.tree.structure(after):
        changes = [f"adds state{path}" for path in new if path not in old]
        changes += [f"drops state{path}" for path in old if path not in new]
        change = " and ".join(changes[:4]) or f"turns {jax.tree.structure(before)} into {jax.tree.structure(after)}"
        raise KeelError(f"The sunk step {change}. {advice}")
    changed = []
    for position, ((keys, leaf), result) in enumerate(zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after))):
        path = jax.tree_util.keystr(keys)
        if position in static and (result is leaf or (type(result) is type(leaf) and result == leaf)):
            continue
        if not (is_array_like(leaf) and is_array_like(result)):
            raise KeelError(f"The sunk step changes state{path} from {leaf!r} to {result!r}. Only arrays can change.")
        was, now = (f"{x.dtype}{list(x.shape)}" for x in (jax.typeof(leaf), jax.typeof(result)))
        if was != now:
            raise KeelError(
                f"The sunk step changes state{path} from {was} to {now}. {advice} "
                f"Start with a {now}, or convert the step's result."
            )
        changed += [position] if position in static else []
    if changed:
        raise _NumbersChanged(changed)
