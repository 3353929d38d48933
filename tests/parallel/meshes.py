"""Meshes for the tests."""

import math

import jax
import pytest
from jax.sharding import AxisType

needs_8_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")


def make_test_mesh(axis_type=AxisType.Auto, **sizes):
    devices = jax.devices()[: math.prod(sizes.values())]
    return jax.make_mesh((*sizes.values(),), (*sizes,), (axis_type,) * len(sizes), devices=devices)
