"""Lowers for Keel with the stock CPU's rules, which an unknown platform would not get, and a few of Keel's own."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax._src.custom_partitioning import custom_partitioning_p
from jax._src.export import _export
from jax._src.interpreters import mlir
from jax._src.lax import parallel
from jax._src.random import threefry2x32
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax_keel.bridge import backends, context, exceptions, ffi_targets, request
from jax_keel.bridge.backends import PLATFORM
from jax_keel.errors import KeelError

_FULL_USE_BYTES = 1 << 15
# The order of the largest matrix that is factored in registers.
_SHORT_PERMUTATION = 8
# Asynchronous collectives are lowered as calls that only XLA knows. Before, they are StableHLO's own ops.
_ASYNC_CALLS_SINCE = (0, 12)


def lower_module(stock: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """`stock(**keywords)` is JAX's `lower_jaxpr_to_module`."""
    parameters, platforms = keywords["lowering_parameters"], keywords["platforms"]
    rules = list(parameters.override_lowering_rules or ())
    if len(platforms) == 1:
        rules += [(primitive, entry.rule) for primitive, entry in mlir._platform_specific_lowerings[PLATFORM].items()]
    if len(platforms) == 1 or "cpu" not in platforms:
        rules.append((_export.call_exported_p, _call_exported))
    if not parameters.for_export:
        # Shardy knows no way to split a custom call.
        is_whole = keywords.get("num_partitions", 1) == 1
        rules.append((threefry2x32.threefry2x32_p, _threefry if is_whole else threefry2x32._threefry2x32_lowering_rule))
        rules += [(jax.lax.erf_p, _erf), (jax.lax.erf_inv_p, _erf_inv)] if is_whole else []
        rules += [(jax.lax.nextafter_p, _next_after)] if is_whole else []
        rules += [(jax.lax.linalg.lu_pivots_to_permutation_p, _permutation)] if is_whole else []
        rules.append((custom_partitioning_p, _custom_partitioning))
        rules += _synchronous_collectives()
    keywords["platforms"] = tuple("cpu" if platform == PLATFORM else platform for platform in platforms)
    keywords["lowering_parameters"] = dataclasses.replace(parameters, override_lowering_rules=tuple(rules))
    if keywords["backend"] is not None or not parameters.for_export:
        keywords["backend"] = backends.client("cpu")
    if parameters.for_export:
        return stock(**keywords)
    if not getattr(jax.config, "jax_cpu_flush_subnormals", True):
        warnings.warn("Keel flushes subnormal floats to zero, though jax_cpu_flush_subnormals is off.", stacklevel=1)
    with ffi_targets.without_loading_lapack():
        result = stock(**keywords)
    _attach_request(result)
    return result


def _attach_request(result: Any) -> None:
    """JAX may compile on another thread, so all that this one has asked for travels in the module."""
    module, asked = result.module, context.current()
    with module.context, ir.Location.unknown():
        for function in asked.extra_passes:
            _run_extra_pass(function, module)
        attributes = module.operation.attributes
        options = asked.options()
        encoded = request.Request(options, asked.modes & {request.OBSERVE, request.OBSERVE_INPUTS}).encode()
        attributes[request.REQUEST_ATTRIBUTE] = ir.StringAttr.get(encoded)
        if options.check_nans == "all":
            exceptions.expect_failures(result.keepalive)
        if result.host_callbacks:
            table = request.register_callbacks(result.host_callbacks)
            result.keepalive.append(table)
            attributes[request.CALLBACKS_ATTRIBUTE] = ir.StringAttr.get(table.tag)


def _run_extra_pass(function: Callable[[ir.Module], Any], module: ir.Module) -> None:
    name = getattr(function, "__qualname__", None) or repr(function)
    signature = _signature(module)
    try:
        function(module)
    except Exception as error:
        raise KeelError(f"The extra pass {name} raised {type(error).__name__}: {error}") from error
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise KeelError(f"The extra pass {name} left an invalid module. {error}") from None
    if _signature(module) != signature:
        raise KeelError(f"The extra pass {name} must keep the function main, of type {signature}.")


def _signature(module: ir.Module) -> str | None:
    symbols = ir.SymbolTable(module.operation)
    return str(symbols["main"].attributes["function_type"]) if "main" in symbols else None


def _threefry(ctx: Any, *operands: ir.Value) -> Any:
    """One op, where the stock rule traces a loop of rounds."""
    result = ctx.avals_out[0]
    operands = tuple(mlir.multi_broadcast_in_dim(ctx, operands, ctx.avals_in, result.shape, result.sharding))
    return stablehlo.CustomCallOp([operands[0].type] * 2, operands, "keel.threefry2x32").results


def _erf(ctx: Any, x: ir.Value) -> Any:
    """jaxlib would expand it on the way to a plugin, which it cannot do for 8-bit floats."""
    return stablehlo.CustomCallOp([x.type], [x], "mhlo.erf").results


def _erf_inv(ctx: Any, x: ir.Value) -> Any:
    """Every normal random number passes through it, and the stock rule writes out some eighty ops."""
    return stablehlo.CustomCallOp([x.type], [x], "keel.erf_inv").results


def _next_after(ctx: Any, *operands: ir.Value) -> Any:
    """It would be expanded into some thirty ops, and Diffrax takes a hundred steps in a row to clip a time."""
    result = ctx.avals_out[0]
    if result.dtype.itemsize < 4:
        return mlir._lowerings[jax.lax.nextafter_p].rule(ctx, *operands)
    operands = tuple(mlir.multi_broadcast_in_dim(ctx, operands, ctx.avals_in, result.shape, result.sharding))
    return stablehlo.CustomCallOp([operands[0].type], operands, "keel.next_after").results


def _permutation(ctx: Any, pivots: ir.Value, *, permutation_size: int) -> Any:
    """One op, which can leave a loop, where the stock rule traces a loop of its own. A short one stays in registers."""
    if permutation_size <= _SHORT_PERMUTATION or not ctx.avals_in[0].size:
        rule = mlir._lowerings[jax.lax.linalg.lu_pivots_to_permutation_p].rule
        return rule(ctx, pivots, permutation_size=permutation_size)
    result = ir.RankedTensorType.get(ctx.avals_out[0].shape, ir.IntegerType.get_signless(32))
    return stablehlo.CustomCallOp([result], [pivots], "keel.pivots_to_permutation").results


def _custom_partitioning(ctx: Any, *operands: ir.Value, call: Any, **parameters: Any) -> Any:
    """Inside a shard_map Keel cuts nothing further, so there the function stands for itself."""
    from jax.extend.core import jaxpr_as_fun

    if getattr(ctx.module_context.axis_context, "device_assignment", None) is None:
        return mlir.lower_fun(jaxpr_as_fun(call), multiple_results=True)(ctx, *operands)
    return mlir._lowerings[custom_partitioning_p].rule(ctx, *operands, call=call, **parameters)


@functools.cache
def _synchronous_collectives() -> list[tuple[Any, Callable[..., Any]]]:
    """The start of an asynchronous one does all its work. Keel's streams overlap it with the rest as they do any."""
    if jax.__version_info__ < _ASYNC_CALLS_SINCE:
        return []

    def start(primitive: Any, ctx: Any, x: ir.Value, **parameters: Any) -> Any:
        ctx = ctx.replace(avals_out=[future.inner_aval for future in ctx.avals_out])
        return mlir._lowerings[primitive].rule(ctx, x, **parameters, is_async=False)

    starts = [x for name, x in vars(parallel).items() if name.endswith("_start_p")]
    ends = [x for name, x in vars(parallel).items() if name.endswith("_done_p")]
    return [*[(x, functools.partial(start, x)) for x in starts], *[(x, lambda _, future: [future]) for x in ends]]


def _call_exported(ctx: Any, *operands: ir.Value, exported: Any) -> Any:
    """What was exported for Keel holds the CPU's lowering, which is the one being asked for."""
    if PLATFORM in exported.platforms:
        renamed = {PLATFORM: "cpu", "cpu": PLATFORM}
        exported = dataclasses.replace(exported, platforms=tuple(renamed.get(p, p) for p in exported.platforms))
    return _export._call_exported_lowering(ctx, *operands, exported=exported)


def discount_context_use(code_bytes: int) -> None:
    """Makes the module that this thread lowered last count by its size towards the life of its MLIR context.

    A context never frees what it has interned, so JAX replaces it after ten modules. That takes as long as a whole
    eager op does, though a small module interns next to nothing. Older versions of JAX never use a context twice.
    """
    slot = getattr(mlir, "_thread_local_context", None)
    if slot is not None and isinstance(slot.value, tuple) and code_bytes < _FULL_USE_BYTES:
        shared, uses = slot.value
        slot.set_local((shared, max(uses - 1, 0) + code_bytes / _FULL_USE_BYTES))


def is_for_keel(ctx: Any) -> bool:
    """For a lowering rule, to which the platform looks like "cpu" either way."""
    return any(
        rule is _call_exported for _, rule in ctx.module_context.lowering_parameters.override_lowering_rules or ()
    )
