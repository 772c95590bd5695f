"""The FFI handlers that jaxlib and users have registered, for "keel" or for "cpu"."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from jaxlib import lapack, xla_client
from jaxlib.cpu import _lapack

from jax_keel.bridge import backends
from jax_keel.bridge.backends import PLATFORM

_for_keel: dict[str, Any] = {}
# Targets with stages besides "execute". XLA's table does not show those, so they are noted as they are registered.
_stateful: set[str] = set()
_lowering = threading.local()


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

    prepare_call = lapack.prepare_lapack_call

    @functools.wraps(prepare_call)
    def name_call(*arguments: Any, **keywords: Any) -> str:
        is_for_keel = getattr(_lowering, "is_for_keel", False)
        return (lapack.build_lapack_fn_target if is_for_keel else prepare_call)(*arguments, **keywords)

    lapack.prepare_lapack_call = name_call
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
    return stages["execute"]


def prepare(name: str) -> None:
    """For a target that a program is about to be bound to."""
    if name.startswith("lapack_"):
        _lapack.initialize()


@contextlib.contextmanager
def without_loading_lapack() -> Iterator[None]:
    """JAX loads SciPy's LAPACK as it lowers, which takes 0.2 s. Keel's own kernels serve small matrices without it."""
    before, _lowering.is_for_keel = getattr(_lowering, "is_for_keel", False), True
    try:
        yield
    finally:
        _lowering.is_for_keel = before
