"""What Keel needs from JAX's internals. No other package imports `jax._src`."""

from __future__ import annotations

import warnings

import jax

from jax_keel.bridge.hooks import missing_hook
from jax_keel.errors import KeelError

_OLDEST, _NEWEST = (0, 10, 2), (0, 12)


def install() -> None:
    """Hooks Keel into JAX. If this JAX lacks what that takes, it raises KeelError and has changed nothing."""
    if hook := missing_hook():
        raise KeelError(
            f"Keel cannot run on jax {jax.__version__}, which has no {hook}. "
            f"Upgrade jax-keel, or install a jax from {_supported()}."
        )
    from jax_keel.bridge import backends, cost_analysis, dlpack, ffi_targets, lowering, persistent_cache

    lowering.install()
    ffi_targets.install()
    dlpack.install()
    cost_analysis.install()
    persistent_cache.install()
    backends.keep_cpu_backend()


def is_tested() -> bool:
    return bool(jax.__version_info__ >= _OLDEST and jax.__version_info__[:2] <= _NEWEST)


def warn_if_untested() -> None:
    """For when Keel is about to be used: having it installed prints nothing."""
    if not is_tested():
        warnings.warn(f"Keel is tested with jax {_supported()}, but this is jax {jax.__version__}.", stacklevel=2)


def _supported() -> str:
    return " to ".join(".".join(map(str, version)) for version in (_OLDEST, _NEWEST))
