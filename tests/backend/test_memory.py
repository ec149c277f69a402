"""What cannot fit is refused, and what can is not sunk. The large models are shapes alone."""

import math
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import softdp
from softdp._backend.blocks import bytes_per_device
from softdp._backend.profile import ACCELERATOR, CPU, profile
from softdp._core import memory
from softdp._linear.direct import is_sparse
from softdp._model.mdp import arrays_of
from softdp._transitions.pooled import Pooled
from softdp._transitions.sharded import Sharded

GIB = 2**30
H100 = int(59.3 * GIB)  # the share of the card that JAX takes


@pytest.fixture
def card(monkeypatch, float32):
    """An empty H100 on a host with 16 GiB."""
    stats = {"bytes_limit": H100, "bytes_in_use": 0}
    device = SimpleNamespace(memory_stats=lambda: stats)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(
        jax, "local_devices", lambda backend=None: jax.devices(backend) if backend else [device]
    )
    monkeypatch.setattr(memory, "_cgroup_limits", lambda: [16 * GIB])
    yield stats
    jax.clear_caches()


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def table(*shape):
    return softdp.Sparse(shaped(*shape, dtype=np.int32), shaped(*shape))


def model(transitions, **options):
    rewards = shaped(*jax.tree.leaves(transitions)[0].shape[:2])
    return jax.eval_shape(lambda P, r: softdp.MDP(P, r, 0.9, **options), transitions, rewards)


def solved(mdp, **options):
    return jax.eval_shape(lambda mdp: softdp.solve(mdp, 0.1, **options).value, mdp)


def test_a_dense_model_that_fills_the_card_holds_no_square_matrix(card):
    def job(mdp):
        value = lambda r: softdp.solve(mdp.replace(rewards=r), 0.1).value.sum()  # noqa: E731
        policy = jnp.full(mdp.rewards.shape, 0.5)
        return jax.grad(value)(mdp.rewards), softdp.evaluate(mdp, policy).value

    program = str(jax.make_jaxpr(job)(model(shaped(60_000, 2, 60_000))))
    assert "[60000,60000]" not in program and "[60000,1,60000]" not in program


def test_a_dense_model_keeps_its_lu_where_there_is_room(card):
    kernel = arrays_of(model(shaped(40_000, 2, 40_000))).kernel
    assert kernel.matrix_cost(40_000) < math.inf
    card["bytes_in_use"] = 40 * GIB
    assert kernel.matrix_cost(40_000) == math.inf


def test_a_dense_model_without_room_for_shortcuts_is_evaluated_by_iteration(monkeypatch):
    monkeypatch.setattr(memory, "ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "SPARE_SHARE", 0)
    rng, states = np.random.default_rng(0), 53
    P, rewards = rng.dirichlet(np.full(states, 0.1), (states, 2)), rng.random((states, 2))
    result = softdp.evaluate(softdp.MDP(P, rewards, 0.9), np.full((states, 2), 0.5))
    exact = np.linalg.solve(np.eye(states) - 0.9 * P.mean(1), rewards.mean(1))
    assert_allclose(result.value, exact, rtol=1e-4)


def test_a_sparse_model_is_refused_by_the_needs_of_its_method(card):
    mdp = model(table(300_000_000, 4, 3))
    with pytest.raises(softdp.TooLargeError, match="value_iteration"):
        solved(mdp)
    solved(mdp, method="value_iteration", tol=0.01)
    jax.eval_shape(softdp.backup, mdp, shaped(mdp.num_states), shaped())
    solved(model(table(250_000_000, 4, 3)))


@pytest.mark.parametrize("transitions", [shaped(60_000, 2, 60_000), table(30_000_000, 4, 32)])
def test_risk_needs_several_tables(card, transitions):
    with pytest.raises(softdp.TooLargeError, match="under risk"):
        solved(model(transitions), risk=0.5)


def test_a_horizon_and_the_lanes_of_a_vmap_are_counted(card):
    with pytest.raises(softdp.TooLargeError, match="the result"):
        solved(model(table(1_000_000, 4, 3), horizon=10_000))
    many = jax.vmap(lambda mdp, alpha: softdp.solve(mdp, alpha).value, (None, 0))
    with pytest.raises(softdp.TooLargeError, match="20,000 lanes"):
        jax.eval_shape(many, model(table(1_000_000, 4, 3)), shaped(20_000))


UNDER_A_LIMIT = """
import resource
import jax, numpy as np, pytest, softdp
jax.config.update("jax_enable_x64", True)
table = softdp.Sparse(np.zeros((20_000, 4, 3), int), np.full((20_000, 4, 3), 1 / 3))
mdp = softdp.MDP(table, np.ones((20_000, 4)), 0.9, horizon=15_000)
for kind in resource.RLIMIT_AS, resource.RLIMIT_DATA:
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (6_000_000 * 1024, before[1]))
    pytest.raises(softdp.TooLargeError, softdp.solve, mdp)
    resource.setrlimit(kind, before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
def test_a_limit_on_the_process_is_respected():
    subprocess.run([sys.executable, "-c", UNDER_A_LIMIT], check=True, timeout=120)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on the host")
@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": GIB, "job/step/memory.max": "max"}),
        ("0::/hidden/by/a/container", {"memory.max": GIB}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": GIB}),
    ],
)
def test_the_limit_of_a_control_group_is_respected(monkeypatch, tmp_path, line, files):
    for name, text in {"cgroup": f"1:cpu:/\n{line}", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "PROCESS", tmp_path)
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    assert memory.host_limit() == GIB


def test_no_index_overflows(card):
    card["bytes_limit"] = 2**50
    with pytest.raises(softdp.TooLargeError, match="2,147,483,648 pairs"):
        model(table(2**29, 4, 1))
    assert is_sparse(table(2**20, 4, 2**8), 2**20)
    assert not is_sparse(table(2**20, 4, 2**9), 2**20)
    assert max(CPU.largest_factorisation, ACCELERATOR.largest_factorisation) ** 2 < 2**31
    assert table(50_000, 2, 1).matrix_cost(50_000) == math.inf


def test_a_compressed_table_is_not_written_out_for_a_shortcut(card):
    kernel = Pooled(shaped(10_000, 10_000, dtype=np.int32), table(100, 1, 100))
    assert not is_sparse(kernel, 10_000) and kernel.matrix_cost(10_000) == math.inf


def test_a_sharded_table_counts_for_one_device():
    sharded = Sharded(table(8, 5, 2, 5), mock.Mock(jax.sharding.Mesh, size=8), 40)
    assert bytes_per_device((sharded, shaped(10))) == 440


def test_host_arrays_must_fit_the_host_and_the_card(card):
    rows, rewards = np.broadcast_to(np.float32(1), (40_000, 2, 40_000)), np.zeros((40_000, 2))
    with pytest.raises(softdp.TooLargeError, match=r"needs 47\.7 GiB"):
        softdp.MDP(rows, rewards, 0.9)
    card["bytes_limit"] = GIB // 4
    with pytest.raises(softdp.TooLargeError, match=r"room for 0\.2 GiB"):
        softdp.MDP(rows[:6000, :, :6000], rewards[:6000], 0.9)


@pytest.mark.parametrize("by_name", [False, True])
def test_the_default_device_decides_the_profile_and_the_memory(card, by_name):
    on_cpu = jax.jit(lambda: profile() is CPU)
    assert not on_cpu() and memory.memory_limit() == H100
    with jax.default_device("cpu" if by_name else jax.devices("cpu")[0]):
        assert on_cpu() and memory.memory_limit() <= 16 * GIB
    assert not on_cpu()
