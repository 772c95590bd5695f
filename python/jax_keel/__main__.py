"""`python -m jax_keel`: what a bug report needs, and a self-test."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable
from typing import Any

import jax_keel
from jax_keel import config
from jax_keel.driver import disk_cache
from jax_keel.machine.target import host_target


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _target() -> str:
    from jax_keel import _native

    target = host_target()
    return f"{target.name}, {8 * target.vector_bytes}-bit vectors, {_native.thread_count()} threads"


def _library() -> str:
    from jax_keel import _native

    return _native.__file__


def _way() -> str:
    """What a program that does not call `enable` gets under these variables."""
    import jax

    from jax_keel.bridge import backends

    if not backends.keel_is_default():
        default = jax.default_backend()
        return f"{default} is the default, and is not Keel. Set JAX_KEEL_AS_CPU=1 to make Keel the cpu platform"
    return "Keel stands in as cpu" if backends.stands_in() else "keel is the default, beside the stock cpu"


def _cache() -> str:
    if disk_cache.folder() == os.devnull:
        return "turned off"
    if fault := disk_cache.fault():
        return f"{disk_cache.folder()} is of no use, since {fault}. Set JAX_KEEL_CACHE_DIR to another folder"
    return f"{disk_cache.folder()} ({disk_cache.used_bytes() >> 20} of {disk_cache.CAPACITY_BYTES >> 20} MiB)"


def _variables() -> str:
    names = sorted(
        name for name in os.environ if name.startswith((config.PREFIX, "JAX_PLATFORM", "XLA_FLAGS", "PJRT_"))
    )
    return " ".join(f"{name}={os.environ[name]}" for name in names) or "none set"


def _check(run: Callable[[Callable[[Any], Any], Any], Any]) -> str:
    """`run(function, x)` must give what NumPy does."""
    import jax.numpy as jnp
    import numpy as np

    x = np.linspace(-1, 1, 48 * 48, dtype=np.float32).reshape(48, 48)
    with jax_keel.options(fallback="error"):
        result = run(lambda x: jnp.sort(jnp.tanh(x @ x).sum(1)), x)
    np.testing.assert_allclose(result, np.sort(np.tanh(x.astype(float) @ x).sum(1)), atol=1e-3)
    return "ok"


def _on_device(function: Callable[[Any], Any], x: Any) -> Any:
    import jax

    jax_keel.enable()
    return jax.jit(function)(jax.device_put(x, jax.devices("keel")[0]))


def _through_ffi(function: Callable[[Any], Any], x: Any) -> Any:
    import jax

    return jax_keel.jit(function)(jax.device_put(x, jax.devices("cpu")[0]))


def _sunk(function: Callable[[Any], Any], x: Any) -> Any:
    return next(jax_keel.sink(lambda state, batch, _: (state, function(batch)), (), [x, x]))[1]


def main() -> int:
    lines: dict[str, Callable[[], str]] = {
        "versions": lambda: ", ".join(f"{x} {_version(x)}" for x in ("jax-keel", "jax", "jaxlib", "llvmlite", "numpy")),
        "python": lambda: f"{platform.python_version()} on {platform.platform()}",
        "target": _target,
        "plugin": _library,
        "cache": _cache,
        "variables": _variables,
        "platform": _way,
        "device": lambda: _check(_on_device),
        "jit": lambda: _check(_through_ffi),
        "sink": lambda: _check(_sunk),
    }
    failed = False
    for name, line in lines.items():
        # A broken installation is when the other lines matter most.
        try:
            text = line()
        except Exception as error:
            text, failed = f"FAILED with {type(error).__name__}: {error}", True
        print(f"{name:10} {text}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
