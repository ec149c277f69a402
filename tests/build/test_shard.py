"""Sharded models on several devices and processes. Run as a script, this file is one of them."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.sharding import Mesh
from numpy.testing import assert_allclose
from scipy import sparse

import softdp
from softdp._model.mdp import arrays_of
from softdp._transitions.ragged import Ragged

STATES = 203  # not a multiple of the devices, and too many to be solved by elimination
COLLECTIVE = r"= (.+?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\("


def launch(devices, *jobs):
    env = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_X64": "1",
        "XLA_FLAGS": f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count={devices}",
        "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3])),
    }
    running = [subprocess.Popen([sys.executable, __file__, *map(str, j)], env=env) for j in jobs]
    try:
        assert [process.wait(180) for process in running] == [0] * len(jobs)
    finally:
        for process in running:
            process.kill()


def test_four_devices():
    launch(4, [])


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch(2, [port, 0], [port, 1])


def test_what_cannot_take_a_sharded_model_says_so(tmp_path):
    model = oracle.random_model(0)
    mdp = softdp.shard(model.mdp())
    for call in (
        lambda: softdp.save(tmp_path / "model.npz", mdp),
        lambda: softdp.stack([model.mdp(), mdp]),
        lambda: softdp.sweep(mdp, alpha=[0, 1]),
        lambda: softdp.sweep(lambda x: mdp, alpha=1, x=[0, 1]),
    ):
        with pytest.raises(ValueError, match="cannot take a sharded model"):
            call()
    with pytest.raises(ValueError, match="needs a table"):
        softdp.shard(model.mdp("operator"))
    with pytest.raises(TypeError, match="mesh must be"):
        softdp.shard(model.mdp(), jax.devices())
    with jax.set_mesh(jax.make_mesh((1,), ("x",))), pytest.raises(ValueError, match="own mesh"):
        softdp.solve(mdp)
    with pytest.raises(ValueError, match="sharded for"):
        softdp.MDP(mdp.transitions, model.r[1:], 0.9)


def uneven():
    """A model in which the first few states lead everywhere, and its ragged table."""
    model = oracle.random_model(1, STATES)
    model.P[:7, 1] = np.random.default_rng(0).dirichlet(np.ones(STATES), 7)
    mdp = softdp.from_arrays(
        [sparse.csr_array(P) for P in model.P.swapaxes(0, 1)], model.r, 0.9, layout="ass"
    )
    assert isinstance(mdp.transitions, Ragged)
    return model, mdp


def step(params, s, a, e):
    """State 1 jumps anywhere. The others move up by `a` with chance `params`, or else down."""
    walk = jnp.where(e == 0, params, jnp.where(e == 1, 1 - params, 0))
    after = jnp.clip(jnp.where(e == 0, s + a, s - 1), 0, STATES - 1)
    return jnp.where(s == 1, e, after), jnp.sin(s + 2.0 * a), jnp.where(s == 1, 1 / STATES, walk)


def walk(chance):
    P, (s, a) = np.zeros((STATES, 3, STATES)), np.indices((STATES, 3))
    P[s, a, np.minimum(s + a, STATES - 1)] += chance
    P[s, a, np.maximum(s - 1, 0)] += 1 - chance
    P[1] = 1 / STATES
    return oracle.Model(P, np.sin(s + 2.0 * a), 0.9)


def from_step(step, chance, **options):
    mesh = jax.make_mesh((2, 2), ("x", "y"))
    return softdp.from_events(step, STATES, 3, STATES, 0.9, params=chance, mesh=mesh, **options)


def table_bytes(mdp):
    """What one device holds."""
    return sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(arrays_of(mdp).kernel))


def check_the_kernels():
    model, ragged = uneven()
    rng = np.random.default_rng(0)
    value, weights = rng.normal(size=(STATES, 2)), rng.random((STATES, 3, 2))
    expected = model.P @ value
    truths = (
        expected,
        expected - value[:, None],
        (weights * expected).sum(1),
        np.einsum("sat,sal->tl", model.P, weights),
    )

    @jax.jit
    def products(table):
        return (
            table.expected_next_value(value),
            table.expected_change(value),
            table.chain_product(weights, value),
            table.inflow(weights),
        )

    for mdp in (model.mdp(), model.mdp("sparse"), ragged):
        split = softdp.shard(mdp)
        assert table_bytes(split) < 0.3 * table_bytes(mdp)
        for found, truth in zip(products(split.transitions), truths, strict=True):
            assert_allclose(found, truth, atol=1e-13)
    three = Mesh(np.array(jax.devices()[1:]), ("x",))
    assert_allclose(products(softdp.shard(ragged, three).transitions)[3], truths[3], atol=1e-13)
    with pytest.raises(ValueError, match="other devices"):
        softdp.shard(split, three)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(softdp.shard)(ragged)


def check_that_the_table_stays_split():
    model = oracle.random_model(2, 1001, extras=True)
    mdp, policy = softdp.shard(model.mdp()), model.greedy(model.r, 1.0)

    def run(mdp, alpha):
        solution = softdp.solve(mdp, alpha)
        return solution.value @ mdp.initial, solution

    # The derivative in α holds a solve and a transposed one.
    program = jax.jit(jax.grad(run, 1, has_aux=True)).lower(mdp, 0.5).compile()
    memory, text = program.memory_analysis(), program.as_text()
    assert memory.argument_size_in_bytes < 0.27 * model.P.nbytes
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 0.8 * model.P.nbytes
    assert "callback" not in text
    sent = [re.findall(r"\[([\d,]+)\]", shape) for shape, _ in re.findall(COLLECTIVE, text)]
    assert max(np.prod(list(map(int, n.split(",")))) for s in sent for n in s) < 4 * model.r.size
    slope, solution = program(mdp, 0.5)
    oracle.assert_certified(solution, model.optimal(0.5))
    best = model.greedy(model.q(model.optimal(0.5)), 0.5)
    assert_allclose(slope, (model.evaluate(best, 1.0) - model.evaluate(best)).mean(), rtol=1e-7)

    value = model.evaluate(policy)
    program = jax.jit(softdp.q_values).lower(mdp, value).compile()
    assert_allclose(program(mdp, value), model.q(value), atol=1e-12)
    table = arrays_of(mdp).kernel
    text = jax.jit(type(table).expected_next_value).lower(table, value[:, None]).compile().as_text()
    assert [kind for _, kind in re.findall(COLLECTIVE, text)] == ["all-gather"]


def check_the_solvers():
    model, ragged = uneven()
    mdp, alphas = softdp.shard(ragged), np.array([0, 0.3, 2])
    solution = softdp.solve(mdp, alphas, tol=1e-8, method="value_iteration")
    oracle.assert_certified(solution, [model.optimal(alpha) for alpha in alphas])

    # Three states leave one device without any.
    model = oracle.random_model(3, 3, extras=True)
    mdp, policy = softdp.shard(model.mdp("sparse")), model.greedy(model.r, 1.0)
    oracle.assert_certified(softdp.evaluate(mdp, policy, 1, tol=1e-9), model.evaluate(policy, 1))
    visits = model.occupancy(policy, np.full(3, 1 / 3))
    assert_allclose(softdp.occupancy(mdp, policy), visits, rtol=1e-8)
    solution = softdp.solve(mdp.replace(rewards=model.r - 9, discount=1), method="policy_iteration")
    assert_allclose(solution.value, model._replace(r=model.r - 9, gamma=1).optimal(), rtol=1e-8)
    timed = softdp.MDP(mdp.transitions, model.r, 0.9, exit_prob=mdp.exit_prob, horizon=2)
    assert_allclose(softdp.solve(timed).value[0], model.q(model.r.max(1)).max(1), rtol=1e-12)

    rings = [
        oracle.ring(np.arange(5.0), 0.9),
        oracle.deterministic([[4], [0], [1], [2], [3]], np.c_[:5], 0.9),
    ]
    both = softdp.shard(softdp.stack([ring.mdp("sparse", initial=np.eye(5)[0]) for ring in rings]))
    paths = softdp.simulate(jax.random.key(0), both, np.zeros(5, int), 5)
    assert_allclose(paths.rewards, [[0, 1, 2, 3, 4], [0, 4, 3, 2, 1]])


def check_derivatives_of_the_rows():
    value = np.cos(np.arange(STATES))
    slope = jax.jit(jax.grad(lambda p: softdp.q_values(from_step(step, p), value).sum()))(0.7)
    assert_allclose(slope, (walk(1).q(value) - walk(0).q(value)).sum(), rtol=1e-10)

    model, value = oracle.random_model(4), value[:6]

    def total(rewards, P):
        return softdp.q_values(softdp.shard(softdp.MDP(P, rewards, 0.9)), value).sum()

    slopes = jax.grad(total, (0, 1))(model.r, model.P)
    assert_allclose(slopes[0], 1)
    # A row is rescaled to sum to 1, so only a successor's lead over the mean counts.
    assert_allclose(slopes[1], 0.9 * (value - (model.P @ value)[..., None]), atol=1e-13)


def check_from_events():
    mdp, model = from_step(step, 0.7), walk(0.7)
    assert table_bytes(mdp) < model.P.nbytes / 2
    oracle.assert_certified(
        softdp.solve(mdp, 1, tol=1e-8, method="value_iteration"), model.optimal(1)
    )
    with pytest.raises(ValueError, match=r"s=0, a=0, e=1\) returned an invalid prob"):
        from_step(step, 1.5)
    with pytest.raises(softdp.TooLargeError, match="more devices"):
        from_step(step, 0.7, max_table_bytes=6000)  # only the device with state 1 needs more


def check_that_the_processes_agree(process):
    def shifted(table):
        return lambda p, s, a, e: step(p + jnp.asarray(table)[s], s, a, e)

    model, other = oracle.random_model(0), oracle.random_model(process)
    shifts = np.zeros(STATES)
    shifts[100] = 0.1 * process
    for call in (
        lambda: softdp.shard(softdp.MDP(other.P, model.r, 0.9)),
        lambda: softdp.shard(softdp.MDP(model.P, model.r, 0.9, horizon=1 + process)),
        lambda: jax.jit(lambda: softdp.shard(softdp.MDP(model.P, other.r, 0.9)))(),
        lambda: from_step(step, 0.7 + 0.1 * process),
        lambda: from_step(jax.jit(shifted(shifts)), 0.7),
        lambda: from_step(step, 0.7, initial=np.eye(STATES)[process]),
        lambda: jax.grad(lambda p: from_step(shifted(shifts + p), 0.7).rewards.sum())(0.0),
    ):
        with pytest.raises(ValueError, match="different models"):
            call()


def on_devices():
    check_the_kernels()
    check_that_the_table_stays_split()
    check_the_solvers()
    check_derivatives_of_the_rows()


def on_hosts(port, process):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    check_that_the_processes_agree(process)
    check_from_events()
    model, ragged = uneven()
    mdp, value = softdp.shard(ragged), np.cos(np.arange(STATES))
    assert len(mdp.transitions.blocks.probs.addressable_shards) == 2
    found = softdp.q_values(mdp.replace(rewards=2 * model.r), value)
    assert_allclose(found, model.q(value) + model.r, atol=1e-13)


if __name__ == "__main__":
    (on_hosts if sys.argv[1:] else on_devices)(*map(int, sys.argv[1:]))
