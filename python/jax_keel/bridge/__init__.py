"""What Keel needs from JAX's internals. No other package imports `jax._src`."""

from __future__ import annotations

import importlib
import inspect
import warnings

import jax

from jax_keel.errors import KeelError

_OLDEST, _NEWEST = (0, 10, 2), (0, 12)

# Every private name that this package uses, by module under `jax._src`.
_HOOKS = {
    "interpreters.mlir": "lower_jaxpr_to_module LoweringParameters _platform_specific_lowerings multi_broadcast_in_dim",
    "xla_bridge": """backends get_backend _backends _backend_errors _backend_factories _backend_lock _default_backend
        _discover_and_register_pjrt_plugins _init_backend""",
    "compilation_cache": "is_cache_used",
    "api": "_post_hook_state",
    "interpreters.pxla": "ExecuteReplicated MeshComputation",
    "array": "ArrayImpl",
    "dlpack": "DLDeviceType",
    "compiler": "_get_cache_key",
    "pjit": "jit_p _infer_params",
    "source_info_util": "register_exclusion",
    "export._export": "call_exported_p _call_exported_lowering",
    "random.threefry2x32": "threefry2x32_p _threefry2x32_lowering_rule",
}
_JAXLIB_HOOKS = {
    "jaxlib.xla_client": "_custom_callback custom_call_targets register_custom_call_target",
    "jaxlib.lapack": "build_lapack_fn_target prepare_lapack_call",
    "jaxlib.cpu._lapack": "initialize",
}


def missing_hook() -> str | None:
    """The first private name that this version of JAX lacks."""
    for path, names in ({f"jax._src.{path}": names for path, names in _HOOKS.items()} | _JAXLIB_HOOKS).items():
        try:
            module = importlib.import_module(path)
        except ImportError:
            return path
        for name in names.split():
            if not hasattr(module, name):
                return f"{path}.{name}"
    mlir = importlib.import_module("jax._src.interpreters.mlir")
    parameters = inspect.signature(mlir.lower_jaxpr_to_module).parameters
    for name in ("platforms", "backend", "lowering_parameters"):
        if name not in parameters or parameters[name].kind is not inspect.Parameter.KEYWORD_ONLY:
            return f"lower_jaxpr_to_module({name}=)"
    return None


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


def warn_if_untested() -> None:
    """For when Keel is about to be used: having it installed prints nothing."""
    version = jax.__version_info__
    if version < _OLDEST or version[:2] > _NEWEST:
        warnings.warn(f"Keel is tested with jax {_supported()}, but this is jax {jax.__version__}.", stacklevel=2)


def _supported() -> str:
    return " to ".join(".".join(map(str, version)) for version in (_OLDEST, _NEWEST))
