"""The program behind `sink`: a traced `while` that takes its batches from a data queue and gives it its outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_keel import _native, session
from jax_keel.bridge import lowering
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


class Leaf(NamedTuple):
    """The type of an array in memory. A typed random key is held as its data."""

    dtype: np.dtype
    shape: tuple[int, ...]
    weak_type: bool = False
    key_implementation: Any = None

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak_type)

    def wrap(self, data: Any) -> Any:
        return data if self.key_implementation is None else jax.random.wrap_key_data(data, impl=self.key_implementation)


class Signature(NamedTuple):
    tree: Any
    leaves: tuple[Leaf, ...]

    def wrap(self, arrays: Sequence[Any]) -> Any:
        return self.tree.unflatten([leaf.wrap(array) for leaf, array in zip(self.leaves, arrays, strict=True)])


def unwrap(array: jax.Array) -> tuple[jax.Array, Leaf]:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(array)
        return data, Leaf(data.dtype, data.shape, key_implementation=jax.random.key_impl(array))
    return array, Leaf(array.dtype, array.shape, array.weak_type)


@dataclass(frozen=True)
class SunkProgram:
    """Its arguments are a token for each ordered effect, the control scalars, the state and the queue's key.

    All but the key are its results too, and it runs with each result in its argument's memory.
    """

    program: _native.Program
    tokens: int
    output: Signature


def compile_loop(step: Step, state: Signature, batch: Signature) -> SunkProgram:
    outputs: list[Signature] = []

    def launch(control: Control, arrays: list[jax.Array], queue: jax.Array) -> tuple[Control, list[jax.Array]]:
        def call(name: str, results: Any, *operands: jax.Array) -> Any:
            return jax.ffi.ffi_call(name, results, has_side_effect=True)(queue, *operands)

        def has_batch(carry: tuple[Control, list[jax.Array]]) -> jax.Array:
            return call("keel_await_batch", jax.ShapeDtypeStruct((), bool), carry[0].cur_loop)

        def body(carry: tuple[Control, list[jax.Array]]) -> tuple[Control, list[jax.Array]]:
            control = carry[0]._replace(next_loop=carry[0].next_loop + 1)
            leaves = call("keel_dequeue", [leaf.struct() for leaf in batch.leaves])
            leaves = [_weakened(x) if leaf.weak_type else x for x, leaf in zip(leaves, batch.leaves, strict=True)]
            before = state.wrap(carry[1])
            after, output = _pair(step(before, batch.wrap(leaves), control))
            _check_state(before, after)
            emitted = [unwrap(jnp.asarray(x)) for x in jax.tree.leaves(output)]
            outputs.append(Signature(jax.tree.structure(output), tuple(leaf for _, leaf in emitted)))
            call("keel_emit", [], *[array for array, _ in emitted])
            control = control._replace(cur_loop=control.cur_loop + 1)
            return control, [unwrap(jnp.asarray(x))[0] for x in jax.tree.leaves(after)]

        return jax.lax.while_loop(has_batch, body, (control, arrays))

    launch.__name__ = f"sunk_{getattr(step, '__name__', 'step')}"
    counter: Any = jax.ShapeDtypeStruct((), np.int32)
    arguments = Control(*[counter] * 3), [leaf.struct() for leaf in state.leaves], jax.ShapeDtypeStruct((), np.uint32)
    code, lowered = lowering.lower(jax.jit(launch, donate_argnums=(0, 1), keep_unused=True), *arguments)
    loaded = session.compile_module(code)
    # Until now it was this that kept the step's callbacks alive.
    del lowered
    tokens = len(loaded.program.donors) - len(Control._fields) - len(state.leaves)
    return SunkProgram(loaded.program, tokens, outputs[-1])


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


def _check_state(before: Any, after: Any) -> None:
    old, new = ({jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(y)} for y in (before, after))
    advice = "The state is updated in place, so a step must return it as it got it."
    if jax.tree.structure(before) != jax.tree.structure(after):
        changes = [f"adds state{path}" for path in new if path not in old]
        changes += [f"drops state{path}" for path in old if path not in new]
        change = " and ".join(changes[:4]) or f"turns {jax.tree.structure(before)} into {jax.tree.structure(after)}"
        raise KeelError(f"The sunk step {change}. {advice}")
    for path in old:
        was, now = (f"{x.dtype}{list(x.shape)}" for x in (jax.typeof(old[path]), jax.typeof(new[path])))
        if was != now:
            raise KeelError(
                f"The sunk step changes state{path} from {was} to {now}. {advice} "
                f"Start with a {now}, or convert the step's result."
            )
