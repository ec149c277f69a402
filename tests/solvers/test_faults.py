"""Answers at γ = 1, and derivatives, are right or fail with their true cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import Model, deterministic

import softdp
from softdp import ConvergenceError, Status, problems


def ending(successors, rewards):
    """A deterministic model at γ = 1, in which a successor of −1 ends the episode."""
    successors = np.array(successors)
    P = np.eye(len(successors))[successors] * (successors >= 0)[..., None]
    return Model(P, np.array(rewards, float), 1.0).mdp()


def walk(cells):
    return problems.gridworld(["G" + "." * cells], 1.0), np.full((cells + 1, 4), 0.25)


@pytest.mark.parametrize("prior", [[0.1, 0.2, 0.7], [1 / 3] * 3])
def test_a_prior_that_was_rounded_to_float32(prior):
    model = deterministic([[1] * 3] * 2, [[-1, -2, -3], [0, 0, 0]], 1.0)
    mdp = model.mdp(action_weights=np.float32(prior))
    solution = softdp.solve(mdp, 1.0)
    truth = [np.log(np.dot(prior, np.exp([-1, -2, -3]))), 0]
    assert_allclose(solution.value, truth, atol=1e-7)
    assert_allclose(softdp.evaluate(mdp, solution.policy, 1.0).value, truth, atol=1e-7)
    costly = mdp.replace(rewards=model.r - 1e-6)
    assert (softdp.solve(costly, 1.0).value == -np.inf).all()


def test_a_state_that_is_no_start_does_not_count(float32):
    mdp = problems.gridworld(["..S.G"], 1.0)
    result = softdp.evaluate(mdp, [3, 3, 1, 1, 0])
    assert result.value[0] == -np.inf and result.start_value == -2
    forest = problems.forest().replace(horizon=2, initial=[0, 0.5, 0.5])
    solution = softdp.solve(forest, [0.0, 1.0])
    assert_allclose(solution.start_value, solution.value[:, 0, 1:].mean(1), rtol=1e-6)


def test_a_slow_chain_has_a_gradient_and_an_occupancy(float32):
    mdp, uniform = walk(300)
    start_value = lambda x: softdp.evaluate(mdp, jax.nn.softmax(x)).start_value  # noqa: E731
    slope = jax.jit(jax.grad(start_value))(jnp.zeros((301, 4)))
    assert_allclose(slope[1, [1, 3]], [-1197, 1199], rtol=2e-3)
    assert_allclose(slope[1, [0, 2]], -1, atol=0.02)
    assert_allclose(softdp.occupancy(mdp, uniform).sum(), 2 * 301 * 601 / 3, rtol=2e-3)


def test_a_walk_that_is_too_long_for_float32_says_so(float32):
    with pytest.raises(ConvergenceError, match=r"float32 cannot resolve .* use float64") as error:
        softdp.evaluate(*walk(1000))
    assert error.value.solution.status == Status.PRECISION_LIMIT


def test_a_loop_whose_rewards_cancel_diverges(precision):
    mdp = ending([[1, -1], [0, -1]], [[1, 0], [-1, 0]])
    solution = softdp.solve(mdp, [0, 1e-3, 1, 100], strict=False)
    assert (solution.status == Status.DIVERGED).all() and (solution.value == np.inf).all()


def test_a_policy_that_never_ends_is_named(float32):
    mdp, stuck = problems.gridworld(["..S.G"], 1.0), [3, 3, 3, 1, 0]
    with pytest.raises(ConvergenceError, match="never ends") as error:
        softdp.successor_features(mdp, stuck, np.eye(5))
    assert "float32" not in str(error.value)
    with pytest.raises(ConvergenceError, match="never end"):
        softdp.occupancy(mdp, stuck)


def test_every_state_that_can_gain_without_limit_does(float32):
    """States 0 and 1 reach one loop, and 2 and 3 another that is far less rewarding. 4 has none."""
    successors = [[-1, 1], [0, 1], [-1, 3], [2, 3], [-1, 4]]
    mdp = ending(successors, [[0, 0], [0, 1], [5, -1], [0, 1e-12], [3, -1]])
    solution = softdp.solve(mdp, strict=False)
    assert solution.status == Status.DIVERGED and solution.value.tolist() == [np.inf] * 4 + [3]
    assert solution.action.tolist() == [1, 1, 1, 1, 0]


def test_a_large_frozen_lake_has_a_useful_bound():
    frozen_lake = pytest.importorskip("gymnasium.envs.toy_text.frozen_lake")
    for seed, frozen in [(0, 0.85), (1, 0.9), (7, 0.9), (8, 0.85), (12, 0.85)]:
        lake = frozen_lake.FrozenLakeEnv(desc=frozen_lake.generate_random_map(30, frozen, seed))
        table = softdp.from_gymnasium(lake, 1.0)
        wide = softdp.solve(table)
        with jax.enable_x64(False):
            narrow = softdp.solve(softdp.from_gymnasium(lake, 1.0))
        error = np.abs(np.asarray(narrow.value) - np.asarray(wide.value)).max()
        assert wide.error_bound < 1e-8 and error <= narrow.error_bound < 1e-3


@pytest.mark.parametrize("horizon", [None, 3])
def test_a_step_that_surely_ends_has_derivatives(horizon):
    """State 0 goes on to state 1 with a chance of p, and state 1 pays 1 and ends."""

    def values(p):
        P = jnp.zeros((2, 2, 2)).at[0, 0, 1].set(p).at[0, 1, 1].set(1)
        mdp = softdp.MDP(P, [[2, 0], [1, 1]], 0.5, exit_prob=1 - P.sum(-1), horizon=horizon)
        first = jnp.array([[1.0, 0], [1, 0]])
        results = softdp.solve(mdp), softdp.evaluate(mdp, first)
        return jnp.array([result.value.ravel()[0] for result in results])

    def mixed(p):
        mdp = ending([[-1, 1], [-1, -1]], [[2, 0], [1, 1]]).replace(discount=0.5, horizon=horizon)
        return softdp.evaluate(mdp, jnp.array([[1 - p, p], [1, 0]])).value.ravel()[0]

    slopes = jax.jit(jax.jacrev(lambda p: jnp.append(values(p), mixed(p))))(0.0)
    assert_allclose(slopes, [0.5, 0.5, 0.5 - 2])
