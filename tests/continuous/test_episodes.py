"""Episodes that end, and discrete actions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

import softdp
from softdp import continuous
from softdp.continuous import Grid

KEY, ALPHAS, PRICES = jax.random.key(0), np.array([0.0, 0.5]), np.array([1.0, 1.5])


def car(x, u, noise=None, xp=jnp):
    speed = xp.clip(x[1] + 0.001 * (u - 1) - 0.0025 * xp.cos(3 * x[0]), -0.07, 0.07)
    place = xp.clip(x[0] + speed, -1.2, 0.6)
    return xp.stack([place, xp.where((place <= -1.2) & (speed < 0), 0, speed)])


def arrives(x, u, after):
    return (after[0] >= 0.5) & (after[1] >= 0)


def fewest_steps(start):
    """Breadth-first search on the exact dynamics, which keeps one state for each small cell."""
    states = np.array(start)[:, None]
    for steps in range(1, 200):
        states = np.concatenate([car(states, u, xp=np) for u in (0, 2)], 1)
        if arrives(None, None, states).any():
            return steps
        cells = np.round(states[0] / 4e-3) * 1000 + np.round(states[1] / 4e-4)
        states = states[:, np.unique(cells, return_index=True)[1]]


def test_mountain_car_is_driven_home_in_nearly_the_fewest_steps(float32):
    env = pytest.importorskip("gymnasium").make("MountainCar-v0")
    states = Grid([-1.2, -0.07], [0.6, 0.07], 101)
    model = continuous.discretise(car, lambda x, u: -1, 1.0, states=states, actions=3, done=arrives)
    solution = continuous.solve(model, 0.0)
    for seed in range(3):
        x, _ = env.reset(seed=seed)
        best, promised, steps, ended = fewest_steps(x), -solution.value(x), 0, False
        while not ended and steps < 200:
            x, _, ended, _, _ = env.step(int(solution.sample(KEY, x)))
            steps += 1
        assert steps <= 1.05 * best and abs(promised - steps) < 5


def walk(**changes):
    """Steps of 1 or 2 along [0, 4], each at its price, until the walker is past the end."""
    given = {
        "dynamics": lambda x, u, noise: x + 1 + u,
        "reward": lambda x, u: -jnp.asarray(PRICES)[u],
        "discount": 0.9,
        "states": Grid(0, 4, 5),
        "actions": 2,
        "done": lambda x, u, after: after[0] > 4.25,
    }
    return continuous.discretise(**given | changes)


def walked(x, alpha):
    """Q, by recursion on the walk itself."""

    def value(x):
        q = walked(x, alpha)
        return alpha * logsumexp(q / alpha) if alpha else q.max()

    return np.array([0.9 * value(y) if y <= 4.25 else 0 for y in (x + 1, x + 2)]) - PRICES


@jax.numpy_rank_promotion("raise")
@jax.numpy_dtype_promotion("strict")
def test_discrete_actions_are_summed_and_the_last_reward_counts():
    solution, x = continuous.solve(walk(), ALPHAS), np.arange(5.0)[:, None]
    q = np.array([[walked(state, alpha) for state in range(5)] for alpha in ALPHAS])
    policy = np.stack([q[0] == q[0].max(1, keepdims=True), softmax(q[1] / 0.5, 1)])
    assert_allclose(solution.discrete.value, [q[0].max(1), 0.5 * logsumexp(q[1] / 0.5, 1)])
    assert_allclose(solution.value(x), solution.discrete.value)
    assert_allclose(solution.q(x[:, None], [0, 1]), q)
    assert_allclose(solution.policy(x), policy)
    assert_allclose(solution.density(x[:, None], [0, 1]), policy)
    samples = np.asarray(solution.sample(KEY, np.tile(x, (2000, 1, 1))))
    assert samples.dtype.kind == "i" and not solution.too_coarse.any()
    assert_allclose(samples.mean(1), policy[..., 1], atol=0.04)

    assert np.isnan(jax.jit(solution.q)(x[0], 2)).all()
    with pytest.raises(ValueError, match=r"u\[1\] is 2; actions are numbered 0 to 1"):
        solution.q(x[0], [0, 2])
    with pytest.raises(ValueError, match="u must hold integers"):
        solution.density(x[0], 0.5)
    with pytest.raises(TypeError, match="discrete"):
        continuous.projected_policy_iteration(solution.model, 0.5, softdp.Uniform(1), key=KEY)


def test_clipping_is_judged_against_the_length_of_an_episode():
    model = walk(discount=0.9999, done=lambda x, u, after: after[0] > 5.5)
    with pytest.raises(ValueError, match="box of states"):
        continuous.solve(model, ALPHAS)


def test_the_error_estimate_keeps_the_ending():
    # Half steps land on the points of the finer grid, which is therefore exact.
    coarse = continuous.solve(walk(dynamics=lambda x, u, noise: x + 0.5 + 0 * u), ALPHAS)
    exact = -(1 - 0.9 ** np.array([9, 7, 5, 3, 1])) / 0.1
    error = abs(coarse.discrete.value[0] - exact)
    assert error.max() > 0.01
    assert_allclose(continuous.discretisation_error(coarse)[0], 2 * error, atol=1e-8)


def test_a_chance_of_ending_is_averaged_over_the_noise():
    model = walk(
        dynamics=lambda x, u, noise: x + u * noise,
        reward=lambda x, u: 0,
        actions=Grid(0, 1, 2),
        noise=([-1, 1], [0.25, 0.75]),
        done=lambda x, u, after: 0.5 * (after[0] > 4),
    )
    assert_allclose(model.mdp.exit_prob, 0.375 * (np.arange(10) == 9).reshape(5, 2))


def test_bad_actions_and_endings_are_refused():
    for error, message, changes in [
        (ValueError, "actions must be an integer of at least 1", {"actions": 0}),
        (TypeError, "number of discrete actions", {"actions": np.array([-1.0, 1.0])}),
        (softdp.TooLargeError, "transition table", {"actions": 10**12}),
        (TypeError, "done must be a function", {"done": np.zeros(5, bool)}),
        (ValueError, "done must return a scalar", {"done": lambda x, u, y: jnp.ones(2)}),
        (ValueError, r"done at .*\[3, 1\] is not", {"done": lambda x, u, y: y[0] / 4}),
    ]:
        with pytest.raises(error, match=message):
            walk(**changes)
