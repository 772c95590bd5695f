"""Recording values from inside compiled programs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jax_keel.bridge import backends, context

# By the thread that collects them. A program may run on another thread, so it is told its own when it is traced.
_collections: dict[int, list[dict[str, list[Any]]]] = {}


def summary(name: str, value: Any) -> None:
    """Records an array, or a pytree of them, for `summaries`. Outside of that it adds nothing to the program."""
    if not isinstance(name, str):
        raise TypeError(f"summary takes a name first, as in summary('loss', loss), but got a {type(name).__name__}.")
    thread = threading.get_ident()
    if _mode(thread) in context.current().modes:
        # Keel keeps effects in order by itself, and JAX allows ordered ones only on one device.
        jax.debug.callback(partial(_record, thread, name), value, ordered=not backends.keel_is_default())


def _mode(thread: int) -> str:
    return f"summaries of {thread}"


def _record(thread: int, name: str, value: Any) -> None:
    for recorded in _collections.get(thread, ()):
        recorded.setdefault(name, []).append(jax.tree.map(to_numpy, value))


def to_numpy(x: Any) -> np.ndarray:
    """A copy. A typed random key gives its data."""
    is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.array(jax.random.key_data(x) if is_key else x)


@contextlib.contextmanager
def summaries() -> Iterator[dict[str, list[Any]]]:
    """Collects this thread's summaries: for each name a list of NumPy values, in order. It is complete on exit."""
    thread = threading.get_ident()
    recorded: dict[str, list[Any]] = {}
    stack = _collections.setdefault(thread, [])
    stack.append(recorded)
    try:
        with context.changed(modes=context.current().modes | {_mode(thread)}):
            yield recorded
        jax.effects_barrier()
    finally:
        stack.pop()
        if not stack:
            del _collections[thread]
