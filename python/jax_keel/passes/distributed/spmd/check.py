"""Checks the shardings that Shardy has left on an op against its rule, which Shardy does not always keep to."""

from __future__ import annotations

import math
from typing import Any

from jaxlib.mlir.dialects import sdy

from jax_keel.ir.stablehlo.modules import sharding_of
from jax_keel.passes.distributed.spmd.tiling import Meshes


def can_run_on_shards(op: Any, meshes: Meshes) -> bool:
    """Every cut must be even, and no factor be cut that the op needs whole."""
    if any(n % count for x in op.results for n, count in zip(getattr(x.type, "shape", ()), _counts(x, meshes))):
        return False
    if "sdy.sharding_rule" not in op.attributes:
        return True
    rule = sdy.OpShardingRuleAttr(op.attributes["sdy.sharding_rule"])
    sizes, whole = rule.factor_sizes, rule.need_replication_factors
    if not whole:
        return True
    for x, mapping in zip((*op.operands, *op.results), (*rule.operand_mappings, *rule.result_mappings), strict=True):
        for count, dimension in zip(_counts(x, meshes), sdy.TensorMappingAttr(mapping).dim_mappings):
            for factor in sdy.DimMappingAttr(dimension).factor_indices:
                if count > 1 and sizes[factor] > 1 and factor in whole:
                    return False
                count //= math.gcd(count, sizes[factor])
    return True


def _counts(x: Any, meshes: Meshes) -> tuple[int, ...]:
    """The tiles along each dimension. None for a whole array, or for a parameter of a shard_map."""
    sharding = sharding_of(x)
    return () if sharding is None else meshes.counts(sharding)
