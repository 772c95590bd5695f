"""Lets JAX's persistent compilation cache, which has a fixed list of platforms, serve Keel's device."""

from __future__ import annotations

import functools
import types
from typing import Any

import jax
from jax._src import compilation_cache, compiler

from jax_keel.bridge.backends import PLATFORM
from jax_keel.bridge.request import CALLBACKS_ATTRIBUTE


@functools.cache
def install() -> None:
    is_cache_used, get_cache_key = compilation_cache.is_cache_used, compiler._get_cache_key
    listed_backend: Any = types.SimpleNamespace(platform="cpu")

    @functools.wraps(is_cache_used)
    def is_used(backend: Any) -> bool:
        return is_cache_used(listed_backend if backend.platform == PLATFORM else backend)

    @functools.wraps(get_cache_key)
    def cache_key(options: Any, backend: Any, computation: Any, *arguments: Any, **keywords: Any) -> str | None:
        # Such a module names a table of this process, so its entry could never be used. Keel's own cache holds it.
        if CALLBACKS_ATTRIBUTE in computation.operation.attributes:
            return None
        # JAX hashes the whole module even when there is no cache to look in.
        if backend.platform == PLATFORM and not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
            return None
        return get_cache_key(options, backend, computation, *arguments, **keywords)

    compilation_cache.is_cache_used, compiler._get_cache_key = is_used, cache_key  # type: ignore[assignment]
