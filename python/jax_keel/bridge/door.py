"""Lowers marked `jax.jit` calls for the stock CPU as custom calls into Keel's runtime.

The mark is the call's name, which every transformation keeps, so grad, vmap and the rest need no rules of ours.
Collectives, shardings and effects belong to the program round the call, so they stay there and split it.
"""

from __future__ import annotations

import collections
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import core, pjit
from jax._src.interpreters import mlir
from jax.extend.core import ClosedJaxpr
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax_keel.bridge import lowering, tracing
from jax_keel.bridge.backends import PLATFORM

MARK = "keel:"

# Besides these, whatever has an effect stays outside, and naming a mesh axis is an effect.
_OUTSIDE = frozenset(
    """shard_map sharding_constraint reshard mesh_cast layout_constraint device_put custom_partitioning
    inspect_sharding pure_callback""".split()
)
# These change a type and compute nothing, so they may be on either side.
_FREE = frozenset(("pvary", "pbroadcast_varying"))
# Their bodies are lowered as they stand, so they can be split too.
_CONTAINERS = frozenset(
    "jit scan while cond shard_map closed_call remat2 checkpoint custom_jvp_call custom_vjp_call".split()
)


@dataclass(frozen=True)
class CustomCall:
    target: str
    attributes: Mapping[str, int | bytes]
    # Result -> the operand whose memory it takes over.
    donors: Mapping[int, int]
    program: Any

    def __reduce__(self) -> tuple:
        """JAX pickles what an executable keeps alive. The attributes in the executable are enough to load it again."""
        return tuple, ()


_segment_p = core.Primitive("keel_segment")
_segment_p.multiple_results = True
_segment_p.def_abstract_eval(lambda *_, segment, **__: segment.out_avals)


def install(compile_call: Callable[[bytes], CustomCall]) -> None:
    """`compile_call` is given each segment's StableHLO."""
    entry = mlir._lowerings[pjit.jit_p]

    def lower_jit(ctx: Any, *operands: Any, name: str, jaxpr: Any, **parameters: Any) -> Any:
        if name.startswith(MARK) and _is_for_stock_cpu(ctx):
            donated = set(itertools.compress(jaxpr.jaxpr.invars, parameters["donated_invars"]))
            jaxpr = _Splitter(name.removeprefix(MARK)).split(jaxpr, donated)
        return entry.rule(ctx, *operands, name=name, jaxpr=jaxpr, **parameters)

    def lower_segment(ctx: Any, *operands: ir.Value, segment: Any, name: str, donated: tuple[bool, ...]) -> Any:
        call = compile_call(_lower_alone(ctx, name, segment, donated))
        ctx.module_context.add_keepalive(call)
        return _emit(ctx, call, operands)

    mlir._lowerings[pjit.jit_p] = dataclasses.replace(entry, rule=lower_jit)
    mlir.register_lowering(_segment_p, lower_segment, cacheable=False)


def _is_for_stock_cpu(ctx: Any) -> bool:
    """What `jax.export` writes must run where Keel is not installed, so there the mark does nothing."""
    module = ctx.module_context
    return tuple(module.platforms) == ("cpu",) and not (
        module.lowering_parameters.for_export or lowering.is_for_keel(ctx)
    )


class _Splitter:
    def __init__(self, name: str) -> None:
        self.name = name
        self.verdicts: dict[Any, bool] = {}

    def stays_outside(self, equation: Any) -> bool:
        name = equation.primitive.name
        if name in _OUTSIDE or (equation.effects and name not in _FREE):
            return True
        if any(variable.aval is core.abstract_token for variable in (*equation.invars, *equation.outvars)):
            return True
        for jaxpr in core.jaxprs_in_params(equation.params):
            if jaxpr not in self.verdicts:
                self.verdicts[jaxpr] = any(map(self.stays_outside, jaxpr.eqns))
            if self.verdicts[jaxpr]:
                return True
        return False

    def split(self, value: Any, donated: set[Any] | None = None) -> Any:
        """A primitive's parameter, with each run of Keel's equations in it made into one."""
        if type(value) is tuple:
            return tuple(map(self.split, value))
        if not isinstance(value, core.Jaxpr):
            return value.replace(jaxpr=self.split(value.jaxpr, donated)) if isinstance(value, ClosedJaxpr) else value
        runs = [(outside, list(run)) for outside, run in itertools.groupby(value.eqns, self.stays_outside)]
        later = dict.fromkeys(_variables(value.outvars))
        pieces = []
        for outside, run in reversed(runs):
            if outside or all(equation.primitive.name in _FREE for equation in run):
                pieces.append([self.enter(equation) for equation in run])
            else:
                pieces.append(self.segment(value, run, later, donated or set()))
            later.update((variable, None) for equation in run for variable in _variables(equation.invars))
        return value.replace(eqns=[equation for piece in reversed(pieces) for equation in piece])

    def enter(self, equation: Any) -> Any:
        if equation.primitive.name not in _CONTAINERS or equation.params.get("name", "").startswith(MARK):
            return equation
        return equation.replace(params={name: self.split(value) for name, value in equation.params.items()})

    def segment(self, parent: Any, run: list[Any], later: dict[Any, None], donated: set[Any]) -> list[Any]:
        made = {variable: None for equation in run for variable in equation.outvars}
        read = {variable for equation in run for variable in _variables(equation.invars)}
        # JAX pairs donated arguments with results in their order, and must do so alike inside and outside.
        ordered = (*parent.invars, *(x for equation in run for x in _variables(equation.invars)))
        inputs = list(dict.fromkeys(x for x in ordered if x in read and x not in made))
        outputs = [x for x in dict.fromkeys((*_variables(parent.outvars), *made)) if x in made and x in later]
        if not outputs:
            return []
        vacancies = collections.Counter((x.aval.shape, x.aval.dtype) for x in outputs)
        donors = []
        for variable in inputs:
            kind = variable.aval.shape, variable.aval.dtype
            donors.append(variable in donated and variable not in later and vacancies[kind] > 0)
            vacancies[kind] -= donors[-1]
        jaxpr = core.Jaxpr((), inputs, outputs, run, debug_info=parent.debug_info.with_unknown_names())
        parameters = {"segment": ClosedJaxpr(jaxpr, ()), "name": self.name, "donated": tuple(donors)}
        return [run[-1].replace(invars=inputs, outvars=outputs, primitive=_segment_p, params=parameters)]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _lower_alone(ctx: Any, name: str, segment: Any, donated: tuple[bool, ...]) -> bytes:
    keywords = {
        "num_const_args": 0,
        "in_avals": segment.in_avals,
        "out_avals": segment.out_avals,
        "ordered_effects": [],
        "platforms": (PLATFORM,),
        "backend": None,
        "axis_context": ctx.module_context.axis_context,
        "donated_args": list(donated),
        "lowering_parameters": mlir.LoweringParameters(hoist_constants_as_args=False),
    }
    known = inspect.signature(mlir.lower_jaxpr_to_module).parameters
    result = mlir.lower_jaxpr_to_module(name, segment, **{key: keywords[key] for key in keywords if key in known})
    ctx.module_context.add_keepalive(result.keepalive)
    return tracing.serialize(result.module)


def _emit(ctx: Any, call: CustomCall, operands: Sequence[ir.Value]) -> list[ir.Value]:
    physical = [core.physical_aval(aval) for aval in ctx.avals_out]
    types = [ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype)) for aval in physical]
    operands = [_unpacked(x, core.physical_aval(aval)) for x, aval in zip(operands, ctx.avals_in, strict=True)]
    attributes = {
        name: ir.StringAttr.get(value) if isinstance(value, bytes) else mlir.i64_attr(value)
        for name, value in call.attributes.items()
    }
    results = mlir.custom_call(
        call.target,
        result_types=[_unsigned(aval, 8) if _bits(aval) < 8 else x for x, aval in zip(types, physical, strict=True)],
        operands=operands,
        backend_config=attributes,
        api_version=4,
        operand_output_aliases={operand: result for result, operand in call.donors.items()},
        operand_layouts=[range(ir.ShapedType(x.type).rank - 1, -1, -1) for x in operands],
        result_layouts=[range(aval.ndim - 1, -1, -1) for aval in physical],
    ).results
    results = [_packed(*entry) for entry in zip(results, physical, types, strict=True)]
    return [mlir.lower_with_sharding_in_types(ctx, x, aval) for x, aval in zip(results, ctx.avals_out, strict=True)]


def _bits(aval: Any) -> int:
    return 8 if aval.dtype in (np.bool_, jax.dtypes.float0) else jax.dtypes.itemsize_bits(aval.dtype)


def _unsigned(aval: Any, bits: int) -> ir.Type:
    return ir.RankedTensorType.get(aval.shape, ir.IntegerType.get_unsigned(bits))


def _unpacked(value: ir.Value, aval: Any) -> ir.Value:
    """XLA packs narrow types several to a byte, where Keel gives each element its own."""
    if _bits(aval) >= 8:
        return value
    return stablehlo.convert(_unsigned(aval, 8), stablehlo.bitcast_convert(_unsigned(aval, _bits(aval)), value))


def _packed(value: ir.Value, aval: Any, result_type: ir.Type) -> ir.Value:
    if _bits(aval) >= 8:
        return value
    return stablehlo.bitcast_convert(result_type, stablehlo.convert(_unsigned(aval, _bits(aval)), value))
