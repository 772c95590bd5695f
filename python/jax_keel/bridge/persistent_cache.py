"""Lets JAX's persistent compilation cache, which has a fixed list of platforms, serve Keel's device."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from jax._src import compilation_cache

from jax_keel.bridge import backends, hooks
from jax_keel.bridge.request import CALLBACKS_ATTRIBUTE

_LISTED_BACKEND: Any = types.SimpleNamespace(platform="cpu", runtime_type="pjrt_ifrt")


def install() -> None:
    hooks.wrap("jax._src.compiler:_get_cache_key", _cache_key)
    hooks.wrap("jax._src.compilation_cache:is_cache_used", _is_used)


def _is_used(stock: Callable[[Any], bool], backend: Any) -> bool:
    return stock(_LISTED_BACKEND if backends.is_keel(backend) else backend)


def _cache_key(
    stock: Callable[..., str | None], options: Any, backend: Any, computation: Any, *more: Any, **keywords: Any
) -> str | None:
    # Such a module names a table of this process, so its entry could never be used. Keel's own cache holds it.
    if CALLBACKS_ATTRIBUTE in computation.operation.attributes:
        return None
    # JAX would hash the whole module even when there is no cache to look in.
    if backends.is_keel(backend):
        if not compilation_cache.is_cache_used(backend) or compilation_cache._get_cache(backend) is None:
            return None
    return stock(options, backend, computation, *more, **keywords)
