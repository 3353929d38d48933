"""Kernel tests run on a Hopper GPU where there is one, and in Pallas's interpreter elsewhere."""

import jax
import pytest

from tests.conftest import ON_HOPPER


@pytest.fixture
def run():
    """`run(function, *arguments)` jits and calls a function that launches kernels."""
    if ON_HOPPER:
        return lambda function, *arguments: jax.jit(function)(*arguments)
    from tests.pallas_kernels.interpreter import interpret

    return interpret
