"""Inverse reinforcement learning, and the examples that plan and learn."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from oracle import goto, random_model

import softdp
from examples import bus_engines, reward_recovery, soft_q_learning
from softdp import irl

FEATURES = np.random.default_rng(0).normal(size=(6, 3, 2)) * [1, 1e-4]
TRUTH = np.array([0.7, -3e3])


def linear(params):
    return FEATURES @ params["weights"]


def exact_counts(mdp):
    return 1000 * softdp.occupancy(
        mdp, softdp.solve(mdp.replace(rewards=FEATURES @ TRUTH), 1).policy
    )


@pytest.mark.parametrize("horizon", [None, 3])
def test_exact_counts_give_the_true_rewards_whatever_their_units(horizon):
    mask = None if horizon is None else softdp.PerStep(np.arange(54).reshape(3, 6, 3) != 20)
    mdp = random_model(0).mdp(horizon=horizon, action_mask=mask)
    fit = irl.fit(mdp, linear, {"weights": np.zeros(2)}, exact_counts(mdp))
    assert fit.converged
    assert_allclose(fit.params["weights"], TRUTH, rtol=1e-5)


def test_another_optimiser_resumes_and_reports_that_it_has_not_converged():
    mdp, options = random_model(0).mdp(), {"optimizer": optax.adam(0.05), "max_steps": 5}
    data, start = exact_counts(mdp), {"weights": np.zeros(2)}
    half = irl.fit(mdp, linear, start, data, **options)
    warm = {"init": half.solution.value, "optimizer_state": half.optimizer_state}
    resumed = irl.fit(mdp, linear, half.params, data, **options, **warm)
    whole = irl.fit(mdp, linear, start, data, **{**options, "max_steps": 10})
    assert not whole.converged and whole.steps == 10 and whole.log_likelihood > half.log_likelihood
    assert_allclose(resumed.params["weights"], whole.params["weights"])


def test_float32_follows_the_valley_between_correlated_parameters(float32):
    def rewards(params):
        return -jnp.stack([params[1] * (200 + np.arange(30) / 30), jnp.full(30, params[0])], 1)

    mdp = softdp.problems.replacement(30, 0.95, cost=4.0, wear=1.5)
    data = 1e5 * softdp.occupancy(mdp, softdp.solve(mdp, 1.0).policy)
    fit = irl.fit(mdp, rewards, np.zeros(2), data)
    assert fit.converged
    assert_allclose(fit.params, [4 + 200 * 1.5, 1.5], rtol=0.01)


def network(layers):
    (first, bias), last = layers
    return jnp.tanh(np.linspace(-1, 1, 30, dtype=first.dtype)[:, None] @ first + bias) @ last


def test_a_network_converges_when_it_has_fitted_and_only_then(precision):
    mdp = softdp.problems.replacement(30, 0.95, cost=4.0, wear=1.5)
    random = np.random.default_rng(0)
    policy = np.asarray(softdp.solve(mdp, 1.0).policy, float)
    seen = np.stack([random.multinomial(20, row / row.sum()) for row in policy])
    start = (random.normal(size=(1, 32)), np.zeros(32)), random.normal(size=(32, 2)) / 6
    true = (seen * np.log(policy)).sum()

    fit = irl.fit(mdp, network, start, seen)
    assert fit.converged and fit.log_likelihood > true
    assert precision == "float32" or fit.gradient_norm > 1e-8  # so it has levelled off
    assert not irl.fit(mdp, network, fit.params, seen, max_steps=100, tol=1e-12).converged
    for steps in 3, 100:  # by the second, the likelihood is high but has only just risen
        assert not irl.fit(mdp, network, start, seen, max_steps=steps).converged
    stuck = irl.fit(mdp, network, jax.tree.map(np.zeros_like, start), seen)
    assert not stuck.converged and stuck.log_likelihood < true - 10


def test_counts_and_bad_data():
    mdp = goto(rewards=[[0, -np.inf], [0, 0]]).mdp()
    assert irl.counts(mdp, [([0, 1, 1], [0, 1, 1]), ([1], [0])]).tolist() == [[1, 0], [1, 2]]
    for message, data in [
        (r"trajectory 1: states\[0\] is 2", [([0], [0]), ([2], [0])]),
        (r"data\[0, 1\] is 1, but that action is forbidden", [([0], [1])]),
        ("no choices", np.zeros((2, 2))),
        ("must have shape", np.ones(2)),
    ]:
        with pytest.raises(ValueError, match=message):
            irl.fit(mdp, lambda r: r, jnp.zeros((2, 2)), data)


def test_rusts_estimates(published_data):
    fit, errors = bus_engines.main([str(published_data)])
    assert fit.converged
    assert_allclose([fit.params["RC"], fit.params["θ11"]], [10.0750, 2.2930], atol=2e-4)
    assert_allclose([fit.log_likelihood, *errors], [-163.584, 1.582, 0.639], atol=1e-3)


def test_bus_engines_on_simulated_data():
    fit, errors = bus_engines.main(["--buses", "200"])
    assert fit.converged
    assert np.all(np.abs(np.array(jax.tree.leaves(fit.params)) - [10, 2.3]) < 4 * errors)


def test_reward_recovery(tmp_path):
    truth, fit = reward_recovery.main(["--episodes", "500", "--out", str(tmp_path / "map.png")])
    assert_allclose(fit.params, truth, atol=0.15)
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


def test_soft_q_learning():
    errors = soft_q_learning.main(["--rounds", "600"])
    assert errors[-1] < 0.02 * errors[0]


def test_a_start_whose_values_diverge_is_named():
    mdp, optimizer = softdp.problems.gridworld(["S.G"], 1.0), optax.sgd(0.1)

    def fit(pay):
        return irl.fit(mdp, constant, pay, np.ones((3, 4)), optimizer=optimizer)

    def constant(pay):
        return jnp.full((3, 4), pay)

    with pytest.raises(softdp.ConvergenceError, match="starting params: the values diverge"):
        fit(1.0)
    jax.eval_shape(fit, 1.0)  # a traced fit cannot know the cause, and does not raise


def test_counts_of_narrow_integers():
    mdp, states, actions = softdp.problems.forest(300), np.uint8([200, 200]), np.uint8([1, 1])
    table = jax.jit(lambda *episode: irl.counts(mdp, [episode]))(states, actions)
    assert table[200, 1] == table.sum() == 2


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("moving", ["alpha", "data", "params", "discount", "closure"])
def test_a_derivative_of_fit_is_refused(moving, jit):
    mdp = random_model(0).mdp()

    def estimate(x):
        at = dict.fromkeys(["alpha", "data", "params", "discount", "closure"], 0.5) | {moving: x}
        return irl.fit(
            mdp.replace(discount=at["discount"]),
            lambda weight: at["closure"] * weight * FEATURES[..., 0],
            at["params"],
            at["data"] * np.ones((6, 3)),
            alpha=at["alpha"],
        ).params

    with pytest.raises(TypeError, match=r"irl\.fit is not differentiable"):
        jax.grad(jax.jit(estimate) if jit else estimate)(0.5)
