"""What Keel needs from JAX's internals. No other package imports `jax._src`."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jax_keel.bridge import hooks
from jax_keel.bridge.hooks import missing_hook
from jax_keel.errors import KeelError

_OLDEST, _NEWEST = (0, 10, 2), (0, 12)


def listen() -> None:
    """Arranges to learn when a program first names Keel. Until then JAX behaves as it does without the package.

    If this JAX lacks anything that Keel needs, it raises KeelError and has changed nothing.
    """
    if hook := missing_hook():
        raise KeelError(
            f"Keel cannot run on jax {jax.__version__}, which has no {hook}. "
            f"Upgrade jax-keel, or install a jax from {_supported()}."
        )
    from jax._src import source_info_util

    from jax_keel.bridge import backends, ffi_targets

    # Keel's own lines are no more the user's than JAX's are, and those of its wrappers would show in every module.
    source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)

    def lower(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not backends.lowers_for_keel(keywords):
            return stock(*arguments, **keywords)
        from jax_keel.bridge import lowering

        install()
        return lowering.lower_module(functools.partial(stock, *arguments), keywords)

    hooks.wrap("jax._src.xla_bridge:canonicalize_platform", backends.start_when_named)
    hooks.wrap("jax._src.interpreters.mlir:lower_jaxpr_to_module", lower)
    ffi_targets.listen()


@functools.cache
def install() -> None:
    """Hooks Keel into JAX, for when it is about to be used."""
    listen()
    from jax_keel.bridge import cost_analysis, ffi_targets, inspection, persistent_cache

    ffi_targets.install()
    inspection.install()
    cost_analysis.install()
    persistent_cache.install()


def is_tested() -> bool:
    return bool(jax.__version_info__ >= _OLDEST and jax.__version_info__[:2] <= _NEWEST)


def warn_if_untested() -> None:
    """For when Keel is about to be used: having it installed prints nothing."""
    if not is_tested():
        warnings.warn(f"Keel is tested with jax {_supported()}, but this is jax {jax.__version__}.", stacklevel=2)


def _supported() -> str:
    return " to ".join(".".join(map(str, version)) for version in (_OLDEST, _NEWEST))
