"""Keeps Python's cycle collector out of a compilation.

The passes make many objects that all live until the end. Left on, the collector walks them again and again, and with
them all of JAX's, which takes a tenth of the time and grows faster than the graph.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from jax_keel.driver import forks


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Of threads that overlap, the first decides when it resumes, so a stream of compilations cannot starve it."""
    with forks.held_off():
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                # Ops and their values refer to each other. All that was made meanwhile is in the youngest generation.
                gc.collect(0)
                gc.enable()
