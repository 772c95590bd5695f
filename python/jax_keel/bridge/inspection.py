"""The callbacks of `jax.debug.inspect_array_sharding`. JAX writes into the module a key that only XLA can follow."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from jax_keel.bridge import hooks

# JAX's lowering keeps each alive.
_callbacks: weakref.WeakValueDictionary[bytes, Callable[[Any], object]] = weakref.WeakValueDictionary()


def install() -> None:
    hooks.wrap("jaxlib.xla_client:encode_inspect_sharding_callback", _note)


def _note(stock: Callable[[Any], bytes], callback: Callable[[Any], object]) -> bytes:
    key = stock(callback)
    _callbacks[key] = callback
    return key


def report(key: bytes, hlo_sharding: Any) -> None:
    """A module that another process lowered has nobody to tell."""
    if callback := _callbacks.get(key):
        callback(hlo_sharding)
