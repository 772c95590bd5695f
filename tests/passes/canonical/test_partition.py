"""What may not go to the fallback."""

import pytest

from jax_keel.config import Options
from jax_keel.errors import KeelError
from jax_keel.ir import ops
from jax_keel.ir.dtypes import U32
from jax_keel.ir.graph import Graph
from jax_keel.passes.canonical.partition import partition


@pytest.mark.parametrize("kind", [ops.PartitionId, ops.Unknown])
def test_a_collective_that_no_rule_took_never_falls_back_to_one_device(kind):
    op = kind([], [(U32, ())], mlir_name="stablehlo.partition_id")
    with pytest.raises(KeelError, match="on several devices"):
        partition(Graph([], [op], op.results), Options(fallback="allow"), lambda _: True)
