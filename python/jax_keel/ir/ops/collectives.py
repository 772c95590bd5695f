"""Ops whose results depend on which device runs them, or on other devices."""

from __future__ import annotations

from jax_keel.ir.axes import Axes
from jax_keel.ir.graph import Op
from jax_keel.ir.ops.foreign import Foreign


class Collective(Foreign):
    """As StableHLO has it. On several devices it becomes views round a `Communication`."""

    replica_groups: tuple[Axes, ...] = ()
    spelling = ("channel_handle", "use_global_device_ids")


class AllGather(Collective, name="all_gather"):
    all_gather_dim: int


class AllToAll(Collective, name="all_to_all"):
    split_dimension: int
    concat_dimension: int
    split_count: int


class ReduceScatter(Collective, name="reduce_scatter"):
    scatter_dimension: int


class CollectivePermute(Collective, name="collective_permute"):
    source_target_pairs: tuple[Axes, ...]


# fmt: off
class AllReduce(Collective, name="all_reduce"): ...
class CollectiveBroadcast(Collective, name="collective_broadcast"): ...
class PartitionId(Collective, name="partition_id"): ...
class ReplicaId(Collective, name="replica_id"): ...
# fmt: on


class Communication(Op):
    """Moves or sums whole blocks within groups of devices, which are named by their positions in the launch.

    Its name is that of the runtime's handler. It has an effect if a group spans processes.
    """

    groups: tuple[Axes, ...] = ()
    is_stablehlo = False


class SumBlocks(Communication, name="keel_all_reduce"):
    """Each result is the sum of that operand over the group."""

    # It may run while ops that do not need it do.
    background: bool = False


class GatherBlocks(Communication, name="keel_all_gather"):
    """The result has the group's operands along a new first axis."""


class ExchangeBlocks(Communication, name="keel_all_to_all"):
    """Block j of member i's result is block i of member j's operand."""


class ScatterSums(Communication, name="keel_reduce_scatter"):
    """Member i's result is the sum of every member's block i."""


class SendBlock(Communication, name="keel_permute"):
    # For each member of each group in turn, the position in the group of its sender. -1 means zeros.
    senders: Axes


class DeviceIndex(Communication, name="keel_device_index"):
    """This device's position in the launch."""
