"""The private names of JAX that this package uses. They are checked before any is replaced."""

from __future__ import annotations

import functools
import importlib
import inspect

_NAMES = {
    "jax._src.api": "_post_hook_state.swap_local",
    "jax._src.array": "ArrayImpl.__dlpack__ ArrayImpl.__dlpack_device__",
    "jax._src.compilation_cache": "is_cache_used",
    "jax._src.compiler": "_get_cache_key",
    "jax._src.distributed": "global_state",
    "jax._src.dlpack": "DLDeviceType",
    "jax._src.export._export": "call_exported_p _call_exported_lowering",
    "jax._src.interpreters.mlir": """lower_jaxpr_to_module LoweringParameters _platform_specific_lowerings
        multi_broadcast_in_dim""",
    "jax._src.interpreters.pxla": "ExecuteReplicated MeshComputation.cost_analysis",
    "jax._src.pjit": "jit_p _infer_params",
    "jax._src.random.threefry2x32": "threefry2x32_p _threefry2x32_lowering_rule",
    "jax._src.source_info_util": "register_exclusion",
    "jax._src.xla_bridge": """backends get_backend make_pjrt_c_api_client _backends _backend_errors _backend_factories
        _backend_lock _default_backend _discover_and_register_pjrt_plugins _init_backend""",
    "jaxlib.cpu._lapack": "initialize",
    "jaxlib.lapack": "build_lapack_fn_target prepare_lapack_call",
    "jaxlib.xla_client": "_custom_callback custom_call_targets register_custom_call_target",
}

# Stock JAX calls the wrappers of these too, so they must still take what the wrappers take: the first parameters in
# order, and then keywords.
_WRAPPED = {
    "is_cache_used": ("backend", ""),
    "_get_cache_key": ("options backend computation", ""),
    "register_custom_call_target": ("name fn platform api_version", ""),
    "lower_jaxpr_to_module": ("", "platforms backend lowering_parameters"),
}


def missing_hook() -> str | None:
    """The first that this version of JAX lacks."""
    for path, names in _NAMES.items():
        for name in names.split():
            try:
                found = functools.reduce(getattr, name.split("."), importlib.import_module(path))
            except (ImportError, AttributeError):
                return f"{path}.{name}"
            if name in _WRAPPED:
                first, keywords = (text.split() for text in _WRAPPED[name])
                parameters = inspect.signature(found).parameters  # type: ignore[arg-type]
                named = {x.name for x in parameters.values() if x.kind is x.KEYWORD_ONLY}
                if list(parameters)[: len(first)] != first or not named.issuperset(keywords):
                    return f"{path}.{name}({', '.join(first + keywords)})"
    return None
