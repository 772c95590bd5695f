"""The passes of `register_hlo_module_transformation`. Those for the CPU apply to Keel while it stands in."""

from __future__ import annotations

from collections.abc import Callable

from jaxlib import _jax

from jax_keel.bridge import hooks

Transformation = Callable[[bytes], bytes | None]

# The stage, the name and the function of each, in the order of their registration.
registered: list[tuple[int, str, Transformation]] = []


def install() -> None:
    hooks.wrap("jaxlib._xla:register_xla_transform", _register)
    hooks.wrap("jaxlib._xla:clear_xla_transform", _clear)


def _register(_: object, name: str, stage: int, function: Transformation) -> None:
    """The stock client is not told, or it would transform a fallback segment a second time."""
    registered.append((stage, name, function))


def _clear(_: object, name: str, stage: int) -> bool:
    count = len(registered)
    registered[:] = [entry for entry in registered if entry[:2] != (stage, name)]
    return len(registered) < count


def transform(text: str) -> bytes | None:
    """The StableHLO module after a trip through HLO and every pass. None if none has changed it."""
    hlo = original = _jax.mlir.mlir_module_to_xla_computation(text).as_serialized_hlo_module_proto()
    for _, _, function in sorted(registered, key=lambda entry: entry[0]):
        hlo = function(hlo) or hlo
    return None if hlo == original else _jax.mlir.hlo_to_stablehlo(hlo)
