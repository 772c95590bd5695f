"""The FFI handlers that jaxlib and users have registered, for "keel" or for "cpu"."""

from __future__ import annotations

import functools
from typing import Any

from jaxlib import xla_client

from jax_keel.bridge import backends
from jax_keel.bridge.backends import PLATFORM

_for_keel: dict[str, Any] = {}
# Targets with stages besides "execute". XLA's table does not show those, so they are noted as they are registered.
_stateful: set[str] = set()


def install() -> None:
    stock = xla_client.register_custom_call_target
    if hasattr(stock, "notes_for_keel"):
        return
    for platform, waiting in xla_client._custom_callback.items():
        for name, handler, version, *_ in waiting:
            _note(name, handler, platform, version)

    @functools.wraps(stock)
    def register(name: str, fn: Any, platform: str = "cpu", api_version: int = 0, *more: Any, **keywords: Any) -> None:
        stock(name, fn, platform, api_version, *more, **keywords)
        _note(name, fn, platform, api_version)

    register.notes_for_keel = True  # type: ignore[attr-defined]
    xla_client.register_custom_call_target = register  # type: ignore[assignment]


def _note(name: str, handler: Any, platform: str, version: int) -> None:
    stages = handler if isinstance(handler, dict) else {"execute": handler}
    if stages.keys() != {"execute"}:
        if platform in ("cpu", "Host"):
            _stateful.add(name)
    elif platform == PLATFORM and version == 1:
        _for_keel[name] = stages["execute"]


def find(name: str) -> Any:
    """The capsule of a stateless handler of the typed FFI, or None."""
    if name in _for_keel:
        return _for_keel[name]
    # Registrations wait until their platform's client exists.
    backends.client("cpu")
    stages = xla_client.custom_call_targets("cpu").get(name)
    if name in _stateful or not isinstance(stages, dict) or stages.keys() != {"execute"}:
        return None
    if name.startswith("lapack_"):
        from jaxlib.cpu import _lapack

        # Lowering does this, but the program may come from a cache or an export.
        _lapack.initialize()
    return stages["execute"]
