"""Risk sees the reward of each outcome, and keeps its bound and its derivatives at the edges."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import random_model
from scipy import special

import softdp
from softdp import Status, problems


def test_an_averse_agent_refuses_a_fair_gamble(new_user):
    rows = [
        "state,action,next_state,probability,reward,done",
        "s,bet,,0.5,10,1",
        "s,bet,,0.5,-10,1",
    ]
    Path("bet.csv").write_text("\n".join([*rows, "s,pay,,1,-1,1"]))
    mdp = softdp.load("bet.csv", 0.9)
    solution = softdp.solve(mdp, risk=[1, 0, -1])
    assert_allclose(solution.q[:, 0, 0], [-9.376, 0, 9.376], atol=1e-3)
    assert solution.action[:, 0].tolist() == [1, 0, 0]
    assert_allclose(
        softdp.solve(mdp.replace(discount=0), risk=[1, 0, -1]).q[:, 0, 0], [-10, 0, 10], atol=1e-5
    )
    swept = softdp.sweep(mdp, alpha=0, risk=[1, -1])
    assert_allclose(swept["value"][:, 0], [-1, 9.376], atol=1e-3)
    averaged = mdp.replace(exit_prob=np.ones((1, 2)))
    with pytest.raises(ValueError, match="only their means"):
        softdp.solve(averaged, risk=1)


def iterated(P, R, discount, risk, steps=200):
    value = np.zeros(len(P), np.longdouble)
    for _ in range(steps):
        ahead = np.where(P > 0, R / discount + value, 0)
        mean = (P * ahead).sum(-1)
        worth = -special.logsumexp(-risk * ahead, -1, P) / risk if risk else mean
        value = discount * worth.max(1)
    return value.astype(float)


@pytest.mark.parametrize(("states", "horizon"), [(6, None), (60, None), (6, 4)])
def test_rewards_for_each_transition(states, horizon, precision):
    P = random_model(0, states).P
    R = np.random.default_rng(0).normal(size=P.shape) * np.where(P > 0, 3, 1e20)
    mdp, risks = (
        softdp.from_arrays(P, R, 0.75, layout="sas", horizon=horizon),
        [-300, -1, 0, 1e-3, 2, 300],
    )
    solution = softdp.solve(mdp, risk=risks)
    truth = [iterated(P, R, 0.75, risk, horizon or 200) for risk in risks]
    error = np.abs((solution.value[:, 0] if horizon else solution.value) - np.array(truth)).max(1)
    assert np.all(error <= solution.error_bound + 1e-12)
    assert error.max() < (1e-9 if precision == "float64" else 1e-4)


def test_the_gradient_in_the_rewards_of_outcomes():
    P = random_model(0).P
    R, direction = np.random.default_rng(0).normal(size=(2, *P.shape))

    def value(x):
        mdp = softdp.from_arrays(P, R + x[0] * direction, x[1], layout="sas")
        return softdp.solve(mdp.replace(horizon=None), risk=x[2]).value[0]

    def plain(x):
        return iterated(P, R + x[0] * direction, x[1], x[2])[0]

    point = np.array([0, 0.75, 2])
    moves = [(plain(point + h) - plain(point - h)) / 2e-5 for h in 1e-5 * np.eye(3)]
    assert_allclose(jax.grad(value)(point), moves, rtol=1e-6)


@jax.enable_x64(True)
def test_chances_that_underflow_ask_for_float64():
    x = np.arange(50.0)
    P = special.softmax(-((x - x[:, None]) ** 2) / 2, 1)[:, None]
    assert_allclose(
        softdp.solve(softdp.MDP(P, x[:, None], 0.9), risk=5.0).value[49], 151.894, atol=1e-3
    )
    with jax.enable_x64(False):
        mdp = softdp.MDP(P, x[:, None], 0.9)
        assert softdp.solve(mdp, risk=0.1).converged
        with pytest.raises(softdp.ConvergenceError, match="use float64") as error:
            softdp.solve(mdp, risk=5.0)
    last = error.value.solution
    assert (
        last.status == Status.PRECISION_LIMIT and abs(last.value[49] - 151.894) < last.error_bound
    )


def test_the_derivative_at_a_chance_of_zero_is_the_limit_from_above(float32):
    @jax.jit
    @jax.grad
    def slope(x, risk):
        forest = problems.forest(fire=x[0])
        return softdp.solve(forest.replace(exit_prob=jnp.full((3, 2), x[1])), risk=risk).value[0]

    assert_allclose(slope(jnp.zeros(2), 0.1)[0], -96.10, rtol=1e-3)
    for risk in (0.1, 0.0, -1.0):
        assert_allclose(slope(jnp.zeros(2), risk), slope(jnp.full(2, 1e-7), risk), rtol=1e-3)
    assert not np.isfinite(slope(jnp.zeros(2), 100.0)[0])  # it is about −exp(700)


def test_a_seeker_of_risk_ignores_an_outcome_of_minus_infinity(precision):
    P = np.array([[[0.5, 0.5]], [[0, 1]]])
    mdp = softdp.MDP(P, np.zeros((2, 1)), 1.0, horizon=1, final_value=[0, -np.inf])
    solution = softdp.solve(mdp, risk=[-1.0, 0.0, 1.0])
    assert_allclose(solution.value[:, 0, 0], [-np.log(2), -np.inf, -np.inf], rtol=1e-6)
    assert (solution.value[:, 0, 1] == -np.inf).all() and (solution.error_bound < 1e-3).all()
