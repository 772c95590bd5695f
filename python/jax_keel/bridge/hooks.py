"""Every private name of JAX that Keel uses, and every function that it wraps. All are checked before any is touched."""

from __future__ import annotations

import functools
import importlib
import inspect
import threading
from collections.abc import Callable
from typing import Any, NamedTuple


class Patch(NamedTuple):
    """Stock JAX calls the wrapper too, so the function must still take these first parameters and these keywords."""

    first: str = ""
    keywords: str = ""


# As "module:attribute". Each wrapper leaves alone what is not Keel's.
PATCHES = {
    # Once JAX has found the package, since it tells nobody when a program first names the platform.
    "jax._src.xla_bridge:canonicalize_platform": Patch("platform"),
    "jax._src.interpreters.mlir:lower_jaxpr_to_module": Patch(keywords="platforms backend lowering_parameters"),
    # Once Keel is used.
    "jax._src.compilation_cache:is_cache_used": Patch("backend"),
    "jax._src.compiler:_get_cache_key": Patch("options backend computation"),
    "jax._src.interpreters.pxla:MeshComputation.cost_analysis": Patch("self"),
    "jaxlib.lapack:prepare_lapack_call": Patch(),
    "jaxlib.xla_client:encode_inspect_sharding_callback": Patch(),
    # Likewise, or before jax 0.12 in a child of fork.
    "jax._src.compiler:backend_compile_and_load": Patch("backend"),
    # Once Keel has started as either platform.
    "jaxlib.xla_client:batched_device_put": Patch(),
    # Once Keel has started as the cpu platform.
    "jaxlib._jax:dlpack_managed_tensor_to_buffer": Patch(),
    "jaxlib._xla:register_xla_transform": Patch(),
    "jaxlib._xla:clear_xla_transform": Patch(),
    # Once it has done so in a job of several processes.
    "jaxlib.xla_client:make_cpu_client": Patch("asynchronous"),
    "jax._src.distributed:State.shutdown": Patch("self"),
    # Once it has started as the keel platform.
    "jax._src.array:ArrayImpl.__dlpack__": Patch("self"),
    "jax._src.array:ArrayImpl.__dlpack_device__": Patch("self"),
    # Once it has loaded a serialised executable.
    "jax._src.interpreters.pxla:UnloadedMeshExecutable.load": Patch("self"),
    # Once a program is lowered with check_nans="all".
    "jax._src.interpreters.pxla:ExecuteReplicated.__init__": Patch("self"),
    # Once one of Keel's exceptions has crossed PJRT.
    "jax.errors:JaxRuntimeError.__new__": Patch(),
}

# Besides reading these, Keel changes the tables among them: it adds its clients to `_backends` and sets
# `_default_backend`, replaces the "cpu" entry of `_backend_factories` when it stands in, and for `jax_keel.jit` wraps
# the entry of `jit_p` in `_lowerings`. It also uses `mlir._thread_local_context` where JAX has that.
NAMES = {
    "jax._src.api": "_post_hook_state.swap_local",
    "jax._src.compilation_cache": "_get_cache",
    "jax._src.core": "Jaxpr Literal Primitive abstract_token jaxprs_in_params physical_aval",
    "jax._src.custom_partitioning": "custom_partitioning_p _custom_partitioning_partition",
    "jax._src.distributed": "global_state",
    "jax._src.dlpack": "DLDeviceType",
    "jax._src.export._export": "call_exported_p _call_exported_lowering",
    "jax._src.interpreters.mlir": """LoweringParameters _lowerings _platform_specific_lowerings custom_call
        dtype_to_ir_type i64_attr lower_fun lower_with_sharding_in_types merge_mlir_modules multi_broadcast_in_dim
        register_lowering""",
    "jax._src.interpreters.pxla": "ExecuteReplicated",
    "jax._src.lax.parallel": "all_gather_start_p all_gather_done_p",
    "jax._src.mesh": "empty_abstract_mesh empty_concrete_mesh",
    "jax._src.pjit": "jit_p _infer_params",
    "jax._src.random.threefry2x32": "threefry2x32_p _threefry2x32_lowering_rule",
    "jax._src.sharding_impls": "_internal_use_concrete_mesh",
    "jax._src.source_info_util": "register_exclusion",
    "jax._src.xla_bridge": """backends backends_are_initialized get_backend make_cpu_client
        register_backend_factory _backends _backend_errors _backend_factories _backend_lock _default_backend
        _discover_and_register_pjrt_plugins _init_backend""",
    "jaxlib._jax": """hlo_module_cost_analysis mlir.hlo_to_stablehlo mlir.mlir_module_to_xla_computation
        mlir.serialize_portable_artifact register_custom_call_target register_custom_type""",
    "jaxlib._profiler": "register_plugin_profiler",
    "jaxlib.cpu._lapack": "initialize",
    "jaxlib.lapack": "build_lapack_fn_target",
    "jaxlib.xla_client": """custom_call_targets initialize_pjrt_plugin load_pjrt_plugin_with_c_api make_c_api_client
        pjrt_plugin_initialized pjrt_plugin_loaded register_custom_call_handler register_custom_type_handler""",
}

_lock = threading.Lock()
applied: set[str] = set()


def wrap(path: str, wrapper: Callable[..., Any]) -> None:
    """From now on, a call of that function of `PATCHES` is `wrapper(function, ...)`. Doing it again does nothing."""
    assert path in PATCHES, f"{path} is not in the table"
    with _lock:
        if path in applied:
            return
        module, _, attribute = path.partition(":")
        *owners, name = attribute.split(".")
        owner = functools.reduce(getattr, owners, importlib.import_module(module))
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(stock, *arguments, **keywords)

        setattr(owner, name, wrapped)
        applied.add(path)


def missing_hook() -> str | None:
    """The first that this version of JAX lacks."""
    names = {f"{module}:{name}": Patch() for module, names in NAMES.items() for name in names.split()}
    for path, patch in (names | PATCHES).items():
        module, _, attribute = path.partition(":")
        try:
            found: Any = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
        except (ImportError, AttributeError):
            return f"{module}.{attribute}"
        first, keywords = patch.first.split(), patch.keywords.split()
        if first or keywords:
            parameters = inspect.signature(found).parameters
            named = {x.name for x in parameters.values() if x.kind is x.KEYWORD_ONLY}
            if list(parameters)[: len(first)] != first or not named.issuperset(keywords):
                return f"{module}.{attribute}({', '.join(first + keywords)})"
    return None
