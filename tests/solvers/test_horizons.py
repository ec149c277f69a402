"""Finite horizons, γ = 1, and the long-run average."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import Model, assert_certified, deterministic, from_mdp, goto, random_model, ring

import softdp
from softdp import Status, problems


def test_backward_induction(precision):
    model, final = random_model(0, gamma=0.97, extras=True), np.arange(6.0)
    mdp = model.mdp("sparse", horizon=200, final_value=final)
    solution = softdp.solve(mdp, [0, 0.5])
    for lane, alpha in enumerate([0, 0.5]):
        values = [final]
        for _ in range(200):
            q = model.q(values[0])
            soft = alpha and alpha * np.log((model.w * np.exp(q / alpha)).sum(1))
            values.insert(0, soft if alpha else q.max(1))
        assert (
            np.abs(solution.value[lane] - np.array(values[:-1])).max() <= solution.error_bound[lane]
        )
    assert solution.policy.shape == (2, 200, 6, 3) and solution.error_bound.max() < 1e-2
    own = softdp.evaluate(mdp, solution.policy, [0, 0.5])
    assert_allclose(own.value, solution.value, atol=float(solution.error_bound.max()))


def test_occupancy_over_a_horizon():
    mdp = random_model(0).mdp(horizon=4)
    solution = softdp.solve(mdp)
    visits = softdp.occupancy(mdp, solution.action)
    assert_allclose(visits.sum((1, 2)), 0.9 ** np.arange(4))
    assert_allclose((visits * mdp.rewards).sum(), solution.value[0].mean())
    with pytest.raises(ValueError, match="is time"):
        softdp.evaluate(mdp, solution.action[:3])


def loops(cost):
    """Two self-loops that cost something, and a free exit."""
    return softdp.MDP([[[1], [1], [0]]], [[-cost, -cost, 0]], 1, exit_prob=[[0, 0, 1]])


def test_entropy_against_the_cost_of_looping(precision):
    solution = softdp.solve(loops(1.0), 1.0)
    assert_certified(solution, -np.log(1 - 2 / np.e))
    assert solution.error_bound < 1e-3
    assert softdp.solve(loops(0.5), 1.0, strict=False).status == Status.DIVERGED
    for cost in (np.log(2), np.log(2) - 1e-6):
        assert not softdp.solve(loops(cost), 1.0, strict=False).converged


def test_cliff_walking_diverges_when_hot(precision):
    mdp = softdp.from_gymnasium("CliffWalking-v1", 1)
    solution = softdp.solve(mdp, [0.7, 0.8], strict=False)
    assert solution.status.tolist() == [Status.CONVERGED, Status.DIVERGED]
    assert_allclose(softdp.backup(mdp, solution.value[0], 0.7), solution.value[0], atol=1e-4)


def test_the_policy_earns_the_value_despite_ties(precision):
    mdp = softdp.from_gymnasium("FrozenLake8x8-v1", 1)
    with jax.enable_x64(True):
        model = from_mdp(softdp.from_gymnasium("FrozenLake8x8-v1", 1))
    solution = softdp.solve(mdp, init=np.full(64, 5.0))
    tolerance = 1e-9 if precision == "float64" else 1e-4
    assert_allclose(solution.value[0], 1, atol=tolerance)
    for policy in (np.array(solution.policy, float), np.eye(4)[solution.action]):
        policy[np.asarray(mdp.terminal)] = [1, 0, 0, 0]
        assert_allclose(model.evaluate(policy), solution.value, atol=tolerance)


def test_loops_that_pay_nothing():
    """State 0 may wait, or collect 1 and then pay the toll of state 1 to leave."""
    P = np.array([[[1, 0], [0, 1]], [[0, 0], [0, 0]]])
    rewards = np.array([[[0, 1], [toll, toll]] for toll in (-2, -0.25)])
    solution = softdp.solve(softdp.MDP(P, rewards, 1, exit_prob=1 - P.sum(-1)))
    assert_allclose(solution.value, [[0, -2], [0.75, -0.25]], atol=1e-12)
    assert solution.action[:, 0].tolist() == [0, 1]


def test_absorbing_states_and_endless_costs():
    assert_allclose(softdp.solve(deterministic([[1], [1]], [[-3], [0]], 1).mdp()).value, [-3, 0])
    trapped = deterministic([[1], [1]], [[0], [-1]], 1).mdp()
    assert softdp.solve(trapped).value.tolist() == [-np.inf, -np.inf]
    with pytest.raises(softdp.ConvergenceError, match="never end"):
        softdp.occupancy(trapped, [0, 0])


def test_the_bound_at_discount_one(precision):
    for seed in range(8):
        model = random_model(seed, 40, gamma=1.0, extras=True)
        model = model._replace(r=-np.abs(model.r) - 0.5)
        solution = softdp.solve(model.mdp("sparse"), [0, 0.1])
        almost = model._replace(gamma=1 - 1e-6)
        truth = []
        for alpha in (0, 0.1):
            value = almost.optimal(alpha)
            for _ in range(4):
                value = model.evaluate(model.greedy(model.q(value), alpha), alpha)
            truth.append(value)
        assert_certified(solution, truth)
        assert solution.error_bound.max() < (1e-9 if precision == "float64" else 1e-2)


def stationary_gain(model, policy, alpha):
    chain = (policy[..., None] * model.P).sum(1)
    weights = np.linalg.solve((np.eye(len(chain)) - chain + 1).T, np.ones(len(chain)))
    return weights @ model._replace(gamma=0.0).evaluate(policy, alpha)


def test_average_reward(precision):
    for seed in range(4):
        model = random_model(seed, 40)
        solution = softdp.solve_average(model.mdp("sparse"), [0, 0.3])
        for lane, alpha in enumerate([0, 0.3]):
            almost = model._replace(gamma=1 - 1e-8)
            value = almost.optimal(alpha)
            gain = stationary_gain(model, almost.greedy(almost.q(value), alpha), alpha)
            assert abs(solution.gain[lane] - gain) <= solution.error_bound[lane] + 1e-12
            assert solution.error_bound[lane] < (1e-9 if precision == "float64" else 1e-4)
            assert_allclose(solution.bias[lane], value - value[0], atol=1e-4)


@pytest.mark.parametrize("size", [2, 40, 400])
def test_periodic_chains(size):
    solution = softdp.solve_average(ring(np.arange(size) == 0, 0.3).mdp("sparse"), tol=1e-9)
    assert_allclose(solution.gain, 1 / size, atol=1e-9, rtol=0)


def test_a_gain_that_differs_between_states(precision):
    apart = Model(np.eye(2)[:, None].repeat(2, 1), goto().r, 0.9).mdp()
    with pytest.raises(softdp.ConvergenceError, match="multichain"):
        softdp.solve_average(apart)
    traced = jax.jit(softdp.solve_average)(apart)
    assert traced.status == Status.MULTICHAIN and np.isnan(traced.gain)
    assert_allclose(softdp.solve_average(goto().mdp()).gain, 2, rtol=1e-6)
    assert_allclose(softdp.solve_average(apart.replace(rewards=np.ones((2, 2)))).gain, 1, rtol=1e-6)


def test_average_reward_refuses_an_episodic_model():
    with pytest.raises(ValueError, match="never end"):
        softdp.solve_average(problems.gambler())


def test_a_loop_whose_rewards_cancel_is_not_taken_for_solved(precision):
    P = np.array([[[0.5, 0.5], [0, 0]]] * 2)
    mdp = softdp.MDP(P, [[1, -3], [-1, -5]], 1, exit_prob=1 - P.sum(-1))
    with pytest.raises(softdp.ConvergenceError, match="cancel"):
        softdp.solve(mdp)
    assert_allclose(softdp.solve(mdp.replace(rewards=[[1, -3], [-2, -5]])).value, [-3, -5])


def test_a_free_loop_earns_entropy_without_limit(precision):
    exits = softdp.MDP([[[1], [0]]], [[0, 1]], 1, exit_prob=[[0, 1]])
    absorbs = deterministic([[0, 1], [1, 1]], [[0, 1], [0, -np.inf]], 1).mdp()
    for mdp in (exits, absorbs):
        solution = softdp.solve(mdp, [0, 1e-30, 1e-3, 0.1], strict=False)
        assert solution.status.tolist() == [Status.CONVERGED] + [Status.DIVERGED] * 3
        assert_allclose(solution.value[0, 0], 1)
    costly = softdp.solve(absorbs.replace(rewards=[[-1, 1], [0, 0]]), [0, 1e-30, 1e-3, 0.1])
    assert_allclose(costly.value[:, 0], 1, atol=1e-4)


def test_the_gradient_is_the_occupancy_before_an_absorbing_goal():
    model = deterministic([[1], [2], [2]], [[0], [-3], [0]], 1)

    def first(rewards, **options):
        return softdp.solve(softdp.MDP(model.P, rewards, 1, **options)).value[0]

    given = jax.grad(lambda r: softdp.evaluate(softdp.MDP(model.P, r, 1), [0, 0, 0]).value[0])
    slopes = jax.grad(first)(model.r), given(model.r), jax.grad(first)(model.r, terminal=[0, 0, 1])
    assert_allclose(slopes, [[[1], [1], [0]]] * 3)


def test_the_cap_covers_every_criterion():
    gambler, lake = problems.gambler(), goto().mdp(horizon=5)
    needed = int(softdp.solve(gambler).iterations)
    caps = np.arange(1, needed + 1)
    capped = softdp.solve(gambler, max_iter=caps, strict=False)
    assert np.all(capped.iterations <= caps) and capped.converged[-1]
    assert np.isfinite(capped.error_bound[capped.converged]).all()
    assert softdp.solve(lake, max_iter=[4, 5], strict=False).status.tolist() == [1, 0]
    average = softdp.solve_average(random_model(0, 40).mdp("sparse"), max_iter=3, strict=False)
    assert average.status == Status.MAX_ITER and average.iterations <= 3
