"""Tests run in float64; those about JAX's default precision ask for the `float32` fixture."""

import gc
import os
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks.counter import as_accelerator

# Compiling is most of the suite's time. Set XLA_FLAGS="" to test fully optimised code.
QUICK = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
os.environ.setdefault("XLA_FLAGS", f"{QUICK} --xla_cpu_parallel_codegen_split_count=1")
# Tracing is the rest. It is quicker without source locations, and with fewer garbage collections.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000, 20, 100)
jax.config.update("jax_enable_x64", os.environ.get("JAX_ENABLE_X64") != "0")


@pytest.fixture(autouse=True, scope="session")
def shared_programs(tmp_path_factory):
    """The files and the workers of one run compile each program only once."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "programs"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(autouse=True, scope="module")
def free_programs():
    """Every compiled kernel is mapped on its own, and Linux allows a process 65,530 mappings."""
    yield
    jax.clear_caches()


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture(params=["float32", "float64"])
def precision(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture
def new_user(tmp_path, monkeypatch):
    """An empty folder, and the default precision and printing, which the code may change."""
    monkeypatch.chdir(tmp_path)
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", False)
    with np.printoptions():
        yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def accelerator():
    """Programs take the shape that they have on a GPU, and run on this device."""
    with as_accelerator():
        yield


@pytest.fixture
def published_data():
    """A folder with other people's data files, which the repository does not carry."""
    beside = Path(__file__).parents[2] / "shared" / "reference" / "data"
    folder = Path(os.environ.get("SOFTDP_DATA", beside))
    if not folder.is_dir():
        pytest.skip("set SOFTDP_DATA to the folder with the published data")
    return folder
