"""What this thread asks of the programs that it lowers. It is part of the key of jit's caches."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax._src import mesh, sharding_impls

from jax_keel import config


@dataclass(frozen=True)
class Context:
    # Parsed arguments of `options`, sorted by name.
    overrides: tuple[tuple[str, Any], ...] = ()
    # The debug modes that are on. Who listens is looked up at each launch, so that a new listener compiles nothing.
    modes: frozenset[str] = frozenset()
    extra_passes: tuple[Callable[[Any], Any], ...] = ()

    def options(self) -> config.Options:
        return config.resolve_options(dict(self.overrides))


_DEFAULT = Context()
_lock = threading.Lock()
# Made on first use, since it lengthens the cache key of every jitted function in the process.
_variable: Any = None


def current() -> Context:
    return (_variable is not None and _variable.value) or _DEFAULT


@contextlib.contextmanager
def changed(**fields: Any) -> Iterator[None]:
    global _variable
    with _lock:
        if _variable is None:
            _variable = jax.make_user_context(None)
    context = dataclasses.replace(current(), **fields)
    with _variable(None if context == _DEFAULT else context):
        yield


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """`jax.set_mesh(None)`, which JAX itself refuses inside an eager `shard_map`."""
    with (
        jax.sharding.use_abstract_mesh(mesh.empty_abstract_mesh),
        sharding_impls._internal_use_concrete_mesh(mesh.empty_concrete_mesh),
    ):
        yield


def options(**overrides: Any) -> contextlib.AbstractContextManager[None]:
    """Sets options for this thread: `fallback`, `memory_budget`, `check_nans`, `stacks`, `save_graphs` and `winograd`.

    They also act on functions that were called before. Ahead-of-time executables keep those they were compiled with.
    """
    return _overridden(config.parse_overrides(overrides))


@contextlib.contextmanager
def _overridden(parsed: dict[str, Any]) -> Iterator[None]:
    with changed(overrides=tuple(sorted((dict(current().overrides) | parsed).items()))):
        yield
