"""Watching every op of a running program."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator

import jax

from jax_keel.bridge import backends
from jax_keel.debug.probes.observe import Event, Listener, listening


def monitor(callback: Callable[[Event], object], *, inputs: bool = False) -> contextlib.AbstractContextManager[None]:
    """Within it, `callback(event)` sees the values of each op that this thread runs on Keel, in execution order.

    With `inputs`, events also hold the op's operands.
    """
    if not callable(callback):
        raise TypeError(f"monitor takes a function of one event, but got {callback!r}.")
    return watching(Listener(callback, wants_inputs=inputs), "monitor")


@contextlib.contextmanager
def watching(listener: Listener, name: str) -> Iterator[None]:
    with listening(listener):
        yield
        if not backends.keel_is_default():
            # The stock device runs `jax_keel.jit` in the background.
            jax.block_until_ready(jax.live_arrays("cpu"))
    if not listener.runs and not backends.keel_is_default():
        warnings.warn(f"{name} saw nothing, since nothing ran on Keel. Call jax_keel.enable() first.", stacklevel=3)
