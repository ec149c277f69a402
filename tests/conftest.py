"""Tests run in float64; those about JAX's default precision ask for the `float32` fixture."""

import os
from pathlib import Path

import jax
import pytest

# Compiling is most of the suite's time. Set XLA_FLAGS="" to test fully optimised code.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jax.config.update("jax_enable_x64", True)


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture(params=["float32", "float64"])
def precision(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture
def published_data():
    """A folder with other people's data files, which the repository does not carry."""
    beside = Path(__file__).parents[2] / "shared" / "reference" / "data"
    folder = Path(os.environ.get("SOFTDP_DATA", beside))
    if not folder.is_dir():
        pytest.skip("set SOFTDP_DATA to the folder with the published data")
    return folder
