"""By default, each state is accurate to its own scale, whatever the other states are worth."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import Model, by_state, deterministic, goto, wide_model

import softdp

PROMISE = {"float64": 1e-9, "float32": 1e-4}
HUGE = {"float64": 1e11, "float32": 1e9}


def goto_beside(reward, gamma=0.9):
    """GOTO, and a third state that no other reaches."""
    return deterministic([[0, 1], [0, 1], [2, 2]], [[1, 0], [0, 2], [reward] * 2], gamma)


@pytest.mark.parametrize("method", ["auto", "value_iteration"])
def test_an_unreachable_huge_value(method, precision):
    for reward in (-HUGE[precision], HUGE[precision], -1e30):
        solution = softdp.solve(goto_beside(reward).mdp(), method=method)
        assert_allclose(solution.value, [18, 20, 10 * reward], rtol=PROMISE[precision])
        assert solution.action[:2].tolist() == [1, 1] and solution.converged
        assert_allclose(solution.q[0], [17.2, 18], rtol=PROMISE[precision])


def test_evaluate_compare_and_sweep_beside_a_huge_value(precision):
    mdp, rtol = goto_beside(-HUGE[precision]).mdp(), PROMISE[precision]
    result = softdp.evaluate(mdp, [1, 1, 0])
    assert_allclose([result.value[:2], result.returns[:2]], [[18, 20]] * 2, rtol=rtol)
    assert_allclose(result.q[0], [17.2, 18], rtol=rtol)
    assert softdp.compare(mdp, [1, 1, 0], [0, 1, 0]) == softdp.Order.BETTER
    alphas = np.linspace(0, 2, 64)
    swept = softdp.sweep(mdp, alpha=alphas)["value"][:, :2]
    assert_allclose(swept, [goto().optimal(alpha) for alpha in alphas], rtol=rtol)


def test_a_growth_model_with_a_tiny_floor(precision):
    capital = np.linspace(1e-10, 2, 50)
    eaten = capital[:, None] ** 0.65 - capital
    rewards = np.where(eaten > 0, -1 / (2 * eaten**2), -np.inf)
    model = deterministic(np.tile(np.arange(50), (50, 1)), rewards, 0.95)
    truth, _, q, _ = by_state(model, 0)
    solution = softdp.solve(model.mdp())
    assert_allclose(truth[49], -328.025, atol=1e-3)
    assert_allclose(solution.value, truth, rtol=PROMISE[precision])
    assert solution.action[49] == 30 and solution.action.tolist() == q.argmax(1).tolist()


@pytest.mark.parametrize(
    ("states", "form", "exits", "gammas"),
    [
        (12, "operator", False, (0.3, 0.9, 0.99, 0.9995)),
        (60, "sparse", True, (0.3, 0.9, 0.99, 0.9995)),
        (12, "dense", True, (1.0,)),
    ],
)
def test_rewards_over_thirty_orders_of_magnitude(states, form, exits, gammas, precision):
    for seed in range(12):
        model = wide_model(seed, states, gammas[seed % len(gammas)], exits)
        alphas = [0, 1e-14, 1e-3, 1e6] if model.gamma < 1 else [0, 1e-18]
        solution = softdp.solve(model.mdp(form), alphas)
        almost = model._replace(gamma=min(model.gamma, 1 - np.longdouble(1e-18)))
        for lane, alpha in enumerate(alphas):
            truth, scale, q, _ = by_state(almost, alpha)
            error = np.abs(np.asarray(solution.value[lane], float) - truth)
            regret = q.max(1) - q[np.arange(states), np.asarray(solution.action[lane])]
            assert np.all(np.maximum(error, regret) <= PROMISE[precision] * scale), (seed, alpha)
            assert error.max() <= solution.error_bound[lane]


def test_given_policies_over_thirty_orders_of_magnitude(precision):
    for seed in range(8):
        model = wide_model(seed, 12, (0.9, 0.9995)[seed % 2], exits=True)
        policy = by_state(model, 1e-3)[3].round(6)
        policy /= policy.sum(1, keepdims=True)
        truth, scale, _, _ = by_state(model, 1e-9, policy)
        value = softdp.evaluate(model.mdp("sparse"), policy, 1e-9).value
        assert np.all(np.abs(np.asarray(value, float) - truth) <= PROMISE[precision] * scale)


def test_a_tie_is_judged_by_its_own_state():
    close = deterministic([[0, 0], [1, 1]], [[1, 1 + 1e-11], [-1e5, -1e5]], 0.9)
    assert softdp.solve(close.mdp()).policy.tolist() == [[0, 1], [0.5, 0.5]]


def test_the_entropy_of_a_nearly_certain_choice():
    model = deterministic([[0, 0], [1, 1]], [[0, -30], [1e-20, 1e-20]], 0.5)
    assert_allclose(softdp.solve(model.mdp(), 1.0).value[0], 2 * np.exp(-30), rtol=1e-9)


@pytest.mark.parametrize("worst", [-1e20, -np.inf])
def test_a_huge_final_value(worst, precision):
    mdp = goto(1.0).mdp(horizon=3, final_value=[0, worst])
    solution = softdp.solve(mdp)
    assert solution.value.tolist() == [[3, 4], [2, 2], [1, 0]]
    assert solution.action.tolist() == [[0, 1], [0, 1], [0, 0]]
    assert softdp.evaluate(mdp, solution.policy).value.tolist() == solution.value.tolist()
    stubborn = softdp.evaluate(mdp, np.ones((3, 2), int))
    assert_allclose(stubborn.value, worst, rtol=1e-6)
    assert_allclose(stubborn.q[2], [[1, worst], [0, worst]], rtol=1e-6)


def test_a_state_that_must_end_at_minus_infinity():
    model = deterministic([[0, 1], [1, 1]], [[1, 5], [5, 5]], 1.0)

    def values(rewards, alpha):
        mdp = softdp.MDP(model.P, rewards, 1.0, horizon=2, final_value=[0, -np.inf])
        return softdp.solve(mdp, alpha)

    solution = values(model.r, 0.5)
    assert solution.value.tolist() == [[2, -np.inf], [1, -np.inf]] and solution.converged
    assert solution.policy[0].tolist() == [[1, 0], [0.5, 0.5]] and solution.error_bound < 1e-12
    by_reward, by_alpha = jax.grad(lambda *x: values(*x).value[0, 0], (0, 1))(model.r, 0.5)
    assert by_reward.tolist() == [[2, 0], [0, 0]] and by_alpha == 0
    assert softdp.backup(model.mdp(), solution.value[1], 0.5).tolist() == [2, -np.inf]
    with pytest.raises(ValueError, match=r"final_value\[1\] is inf"):
        model.mdp(horizon=2, final_value=[0, np.inf])


def test_horizons_over_thirty_orders_of_magnitude(precision):
    for seed in range(8):
        model = wide_model(seed, 12, (1e-9, 0.3, 0.99, 1.0)[seed % 4], exits=seed % 2)
        value = scale = np.zeros(12, np.longdouble)
        for _ in range(30):
            q = model.q(value)
            value, best = q.max(1), (np.arange(12), q.argmax(1))
            scale = Model(model.P, np.abs(model.r), model.gamma).q(scale)[best]
        solution = softdp.solve(model.mdp(horizon=30, exit_prob=(1 - model.P.sum(-1)).round(14)))
        error = np.abs(np.asarray(solution.value[0], float) - value).astype(float)
        assert np.all(error <= PROMISE[precision] * scale) and error.max() <= solution.error_bound


@pytest.mark.parametrize("states", [12, 60])
def test_gradients_over_thirty_orders_of_magnitude(states, precision):
    """Scaling every reward scales the values, so each derivative must be the value itself."""

    @jax.jit
    def slopes(mdp):
        def values(factor):
            return softdp.solve(mdp.replace(rewards=factor * mdp.rewards)).value

        return jax.jacfwd(values)(1.0), jax.jacrev(values)(1.0)

    for seed in range(6):
        model = wide_model(seed, states, (0.5, 0.9, 0.99)[seed % 3])
        truth, scale, _, _ = by_state(model, 0)
        for slope in slopes(model.mdp("sparse")):
            ratio = np.abs(np.asarray(slope, float) - truth) / scale / PROMISE[precision]
            assert ratio.max() <= 1, seed


def test_the_gradient_in_the_discount_beside_a_huge_value(precision):
    mdp = goto_beside(-HUGE[precision]).mdp()
    slope = jax.grad(lambda gamma: softdp.solve(mdp.replace(discount=gamma)).value[0])(0.9)
    assert_allclose(slope, 200, rtol=PROMISE[precision])


def test_an_average_that_a_huge_bias_would_blur_fails_loudly():
    model = deterministic([[0, 1], [0, 1], [0, 0]], [[1, 0], [0, 2], [-1e20, -1e20]], 0.9)
    with pytest.raises(softdp.ConvergenceError):
        softdp.solve_average(model.mdp())
    assert_allclose(softdp.solve_average(model._replace(r=model.r.clip(-1e3)).mdp()).gain, 2)
    assert jnp.isfinite(softdp.solve_average(model.mdp(), strict=False).error_bound)


@pytest.mark.parametrize("method", ["auto", "value_iteration"])
def test_a_huge_start_beside_a_huge_penalty(method, precision):
    mdp = deterministic([[0, 1], [0, 1], [2, 2]], [[1, -1e20], [1, 1], [1, 1]], 0.9).mdp()
    starts = np.array([1e9, -1e15, 1e18])[:, None] * np.ones(3)
    assert_allclose(softdp.solve(mdp, init=starts, method=method).value, 10, PROMISE[precision])
