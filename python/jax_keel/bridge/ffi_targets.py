"""The FFI handlers that jaxlib and users have registered, for "keel" or for "cpu"."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from jaxlib import _jax, lapack, xla_client
from jaxlib.cpu import _lapack

from jax_keel.bridge import hooks
from jax_keel.bridge.backends import PLATFORM

_for_keel: dict[str, Any] = {}
# Targets with stages besides "execute". XLA's table does not show those, so they are noted as they are registered.
_stateful: set[str] = set()
_lowering = threading.local()
_loading = threading.Lock()


def listen() -> None:
    """JAX hands each of the CPU's targets to the first handler that it is given, which is otherwise jaxlib's own."""

    def register(name: str, handler: Any, platform: str, version: int = 0, *more: Any) -> None:
        _jax.register_custom_call_target(name, handler, platform, version, *more)
        _note(name, handler, platform, version)

    # The stock client would do this as it starts, which may be never. A stateful handler needs its type first.
    xla_client.register_custom_type_handler("cpu", _jax.register_custom_type)
    xla_client.register_custom_call_handler("cpu", register)


def install() -> None:
    xla_client.register_custom_call_handler(PLATFORM, _note)
    hooks.wrap("jaxlib.lapack:prepare_lapack_call", _name_lapack_call)


def _name_lapack_call(stock: Callable[..., str], *arguments: Any, **keywords: Any) -> str:
    is_for_keel = getattr(_lowering, "is_for_keel", False)
    return (lapack.build_lapack_fn_target if is_for_keel else stock)(*arguments, **keywords)


def _note(name: str, handler: Any, platform: str, version: int = 0, *_: Any) -> None:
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
    stages = xla_client.custom_call_targets("cpu").get(name)
    if name in _stateful or not isinstance(stages, dict) or stages.keys() != {"execute"}:
        return None
    return stages["execute"]


def is_jaxlibs(name: str) -> bool:
    """These only compute their results."""
    return name.startswith(("lapack_", "cpu_csr_")) and name.endswith("_ffi")


def prepare(name: str) -> None:
    """For a target that a program is about to be bound to."""
    if name.startswith("lapack_"):
        _load_lapack()


@functools.cache
def _load_lapack() -> None:
    """jaxlib takes it from two modules of `scipy.linalg`. They load in a tenth of the time that their package takes."""
    with _loading, contextlib.ExitStack() as stack:
        if "scipy.linalg" not in sys.modules:
            places = [f"{place}/linalg" for place in importlib.import_module("scipy").__path__]
            for name in ("scipy.linalg.cython_blas", "scipy.linalg.cython_lapack"):
                spec = importlib.machinery.PathFinder.find_spec(name, places)
                assert spec and spec.loader, f"SciPy has no {name}"
                sys.modules[name] = module = importlib.util.module_from_spec(spec)
                # The package, once it is imported, must import them itself to have them as attributes.
                stack.callback(sys.modules.pop, name, None)
                spec.loader.exec_module(module)
        _lapack.initialize()


@contextlib.contextmanager
def without_loading_lapack() -> Iterator[None]:
    """JAX loads SciPy's LAPACK as it lowers, which takes 0.2 s. Keel's own kernels serve small matrices without it."""
    before, _lowering.is_for_keel = getattr(_lowering, "is_for_keel", False), True
    try:
        yield
    finally:
        _lowering.is_for_keel = before
