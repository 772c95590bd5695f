"""`jax_keel.jit`: on the stock CPU device, a function becomes one XLA FFI custom call into Keel's runtime."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jax_keel import _native, bridge
from jax_keel.bridge import door
from jax_keel.driver import disk_cache, session

_TARGET = "keel_run_program"
# Nothing tells when XLA drops an executable that this process did not lower, so its programs are kept by recency.
_on_demand: deque[Any] = deque(maxlen=256)
# By digest. Each lives as long as the lowerings and executables that call it.
_calls: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def jit(
    f: Callable[..., Any],
    *,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
) -> Any:
    """Like `jax.jit`, but Keel compiles and runs `f` on the stock CPU device too."""
    names = static_argnames if static_argnames is None or isinstance(static_argnames, str) else tuple(static_argnames)
    jitted = functools.partial(
        jax.jit, static_argnums=static_argnums, static_argnames=names, donate_argnums=donate_argnums
    )
    if not callable(f):
        raise TypeError(f"jax_keel.jit takes a function, but was given {f!r}.")
    name = getattr(f, "__name__", type(f).__name__)
    inner = jitted(_renamed(f, f, door.MARK + name))
    # JAX lowers the outermost call as the program itself, by no rule, so the marked call must be inside another.
    return jitted(_renamed(inner, f, name))


def _renamed(function: Callable[..., Any], like: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(like, updated=())
    def renamed(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    renamed.__name__ = name
    return renamed


def _compile_call(code: bytes) -> door.CustomCall:
    digest = int(disk_cache.digest(code)[:15], 16)
    if (call := _calls.get(digest)) is None:
        program = session.compile_module(code).program
        donors = {result: donor for result, donor in enumerate(program.donors) if donor >= 0}
        compiled = door.CustomCall(_TARGET, {"program": digest, "stablehlo": code}, donors, program)
        # Of threads that race, all must use the program that is published.
        if (call := _calls.setdefault(digest, compiled)) is compiled:
            weakref.finalize(call, _native.withdraw_program, digest, program.key).atexit = False
    _native.publish_program(digest, call.program.key)
    return call


def load_on_demand(code: bytes) -> None:
    """The handler's way out when it meets a call that another process lowered."""
    _on_demand.append(_compile_call(code))


bridge.install()
door.install(_compile_call)
jax.ffi.register_ffi_target(_TARGET, _native.handler(_TARGET), platform="cpu")
