"""Inputs that have broken other solvers."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import Model, assert_certified, deterministic, from_mdp, goto, ring
from scipy import sparse

import softdp
from softdp import Status, problems

METHODS = ["auto", "value_iteration", "policy_iteration"]


@pytest.mark.parametrize("method", METHODS)
def test_two_states(method, precision):
    for model, truth in [
        (goto(), (18, 20)),
        (goto(0.999), (1998, 2000)),
        (goto(0.9999), (19998, 20000)),
        (goto(0.0), (1, 2)),
        (goto(rewards=np.ones((2, 2))), (10, 10)),
        (goto(rewards=np.zeros((2, 2))), (0, 0)),
        (goto(rewards=[[1e12, 0], [0, 2e12]]), (18e12, 20e12)),
        (goto(rewards=[[1e-12, 0], [0, 2e-12]]), (18e-12, 20e-12)),
    ]:
        solution = softdp.solve(model.mdp(), method=method)
        assert solution.value.dtype == precision
        assert_certified(solution, model.optimal())
        assert_allclose(solution.value, truth, rtol=1e-9 if precision == "float64" else 2e-6)


@pytest.mark.parametrize("method", METHODS)
def test_an_oscillation_ends_in_float32(method, float32):
    solution = softdp.solve(ring([100, -100], 0.99).mdp(), method=method)
    assert assert_certified(solution, [100 / 1.99, -100 / 1.99]) < 2e-3
    assert solution.iterations < 3000


def test_a_tiny_reward_is_not_mistaken_for_convergence():
    solution = softdp.solve(ring([1e-7], 0.9999).mdp(), tol=1e-6, method="value_iteration")
    assert_allclose(solution.value, 1e-3, atol=1e-6)


def test_extreme_temperatures(precision):
    alphas = np.array([0, 1e-30, 1, 1e6])
    solution = softdp.solve(deterministic([[0, 0]], [[100, 100]], 0.9).mdp(), alphas)
    assert_certified(solution, (100 + alphas[:, None] * np.log(2)) / (1 - 0.9))
    assert_allclose(solution.value[2], 1006.93, atol=0.005)
    assert_allclose(solution.policy, 0.5)


def test_a_large_offset_does_not_blur_the_policy(float32):
    model = from_mdp(problems.replacement(90))._replace(gamma=0.9999)
    model = model._replace(P=model.P / model.P.sum(-1, keepdims=True))
    truth = model.optimal(1.0)
    solution = softdp.solve(model.mdp("sparse"), 1.0)
    assert assert_certified(solution, truth) < 1e-3
    assert_allclose(solution.policy, model.greedy(model.q(truth), 1.0), rtol=1e-4)


def test_ties_do_not_make_policy_iteration_cycle():
    solution = softdp.solve(softdp.from_gymnasium("FrozenLake-v1", 0.99), method="policy_iteration")
    assert_allclose(solution.value[0], 0.5420259320, atol=1e-9)
    assert solution.iterations < 12
    assert_allclose(solution.policy[6], [0.5, 0, 0.5, 0])


def test_a_terminal_state_earns_no_entropy():
    P = np.array([[[0, 1], [0, 1]], [[0, 0], [np.nan, 0]]])
    mdp = softdp.MDP(P, [[0, 0], [5, np.nan]], 0.9, terminal=[False, True])
    solution = softdp.solve(mdp, 1.0)
    assert_allclose(solution.value, [np.log(2), 0], atol=1e-12)
    assert solution.value[1] == 0 and (solution.q[1] == 0).all()
    assert_allclose(solution.policy, 0.5)


def test_every_way_to_forbid_an_action_agrees():
    P = np.array([[[1.0], [np.nan]]])
    for rewards, options in [
        ([[1, -np.inf]], {}),
        ([[1, np.nan]], {"action_mask": [[1, 0]]}),
        ([[1, 7]], {"action_weights": [1, 0]}),
    ]:
        solution = softdp.solve(softdp.MDP(P, rewards, 0.9, **options), 0.5)
        assert_allclose(solution.value, 10)
        assert solution.policy.tolist() == [[1, 0]]
        assert solution.q[0, 1] == solution.log_policy[0, 1] == -np.inf


def test_a_huge_penalty_does_not_spoil_the_bound():
    solution = softdp.solve(goto(rewards=[[1, 0], [-1e30, 2]]).mdp(), tol=1e-10)
    assert_certified(solution, (18, 20))


def test_a_mixed_batch_keeps_its_good_lanes():
    mdp = goto(np.array([0.5, 0.999, 1])).mdp()
    with pytest.raises(softdp.ConvergenceError, match=r"lane\[2\].*diverge") as caught:
        softdp.solve(mdp)
    assert_allclose(caught.value.solution.value[:2], [[2, 4], [1998, 2000]])
    traced = jax.jit(softdp.solve)(mdp)
    assert traced.status.tolist() == [Status.CONVERGED, Status.CONVERGED, Status.DIVERGED]
    assert_allclose(traced.value, [[2, 4], [1998, 2000], [np.nan, np.nan]])
    assert np.isnan(traced.policy[2]).all() and np.isfinite(traced.policy[:2]).all()


def test_a_long_ring_stays_sparse():
    size = 100_000
    P = sparse.csr_array((np.ones(size), (np.arange(size), (np.arange(size) + 1) % size)))
    mdp = softdp.from_arrays([P], np.arange(size) == 0, 0.9999, layout="ass")
    assert sum(x.nbytes for x in jax.tree.leaves(mdp)) < 32 * size
    truth = 0.9999 ** (-np.arange(size) % size) / (1 - 0.9999**size)
    assert_certified(softdp.solve(mdp, tol=1e-8), truth)


def test_rows_off_by_float32_rounding_are_rescaled():
    P = np.full((3, 1, 3), np.float32(1 / 3), float)
    solution = softdp.solve(softdp.MDP(P, np.ones((3, 1)), 0.99999))
    assert_certified(solution, Model(np.full((3, 1, 3), 1 / 3), np.ones((3, 1)), 0.99999).optimal())
