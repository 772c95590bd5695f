"""The devices of a program are read from compile options as jaxlib writes them."""

import numpy as np
import pytest
from jaxlib import xla_client

from jax_keel.bridge.placement import read_placement


@pytest.mark.parametrize("devices", [[[0]], [[3]], [[1, 0, 2]], [[2], [0]], [[0, 1], [2, 300]]])
def test_devices_are_listed_replica_by_replica(devices):
    options = xla_client.CompileOptions()
    options.device_assignment = assignment = xla_client.DeviceAssignment.create(np.array(devices, np.int32))
    placement = read_placement(options.SerializeAsString())
    assert (placement.devices, placement.replicas) == (np.ravel(devices).tolist(), len(devices))
    assert placement.assignment == assignment.serialize()


def test_options_without_devices_mean_the_first():
    placement = read_placement(xla_client.CompileOptions().SerializeAsString())
    assert (placement.devices, placement.replicas) == ([0], 1)
    assert placement.assignment == xla_client.DeviceAssignment.create(np.zeros((1, 1), np.int32)).serialize()
