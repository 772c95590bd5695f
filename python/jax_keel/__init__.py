"""A JAX backend for CPUs. Only the names in `__all__` are public.

JAX imports this package in every process, used or not, so each name's module is loaded on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from jax_keel.errors import FallbackWarning, KeelError

if TYPE_CHECKING:
    from jax_keel.bridge.context import options

_HOMES = {
    "options": "bridge.context",
}

__all__ = ["FallbackWarning", "KeelError", "enable", "options"]


def enable() -> None:
    """Makes Keel the default device, also after JAX has been used. Arrays that exist stay where they are."""
    from jax_keel import bridge, device

    bridge.install()
    from jax_keel.bridge import backends

    if not backends.is_registered():
        device.initialize()
    backends.make_default()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jax_keel' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"jax_keel.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
