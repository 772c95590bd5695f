"""Each level's verifier refuses what the level does not allow."""

import pytest

from jax_keel import KeelError
from jax_keel.ir import dtypes, ops
from jax_keel.ir.graph import Op, Value
from jax_keel.ir.verifier import CANONICAL, FUSED, NATIVE, READ, SELECTED, Level, verify

ROW, MATRIX = (dtypes.F32, (3,)), (dtypes.F32, (3, 3))


def test_it_names_the_stage_and_the_op():
    graph = ops.build([ROW, (dtypes.F32, (4,))], lambda x, y: ops.Add.of(x, y))
    with pytest.raises(KeelError, match="After fuse, add at .* cannot make"):
        verify(graph, CANONICAL, "fuse")


@pytest.mark.parametrize("level", [level for level in Level if level >= READ], ids=lambda level: level.name)
def test_an_unknown_op_is_refused_at_every_level(level):
    class Unknown(Op):
        pass

    with pytest.raises(KeelError, match="is a Unknown, which cannot be at level"):
        verify(ops.build([ROW], lambda x: Unknown([x], [ROW]).result), level)


@pytest.mark.parametrize(
    ("attributes", "named"), [({"permutation": (1, 0), "permutations": ()}, "permutations"), ({}, "permutation")]
)
def test_an_attribute_too_many_or_too_few_is_refused(attributes, named):
    graph = ops.build([MATRIX], lambda x: ops.Transpose([x], [MATRIX], **attributes).result)
    with pytest.raises(KeelError, match=f"differs in {named}"):
        verify(graph, READ)


def test_an_op_lives_only_at_its_levels():
    graph = ops.build([ROW], lambda x: ops.Negate.of(x))
    verify(graph, SELECTED)
    with pytest.raises(KeelError, match="is a Negate, which cannot be at level FUSED"):
        verify(graph, FUSED)


def test_a_value_of_another_graph_is_refused():
    with pytest.raises(KeelError, match="not defined before it"):
        verify(ops.build([ROW], lambda x: ops.Add.of(x, Value(*ROW))), NATIVE)
