"""Implicit derivatives, against identities and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import deterministic, goto, listed, random_model, ring

import softdp
from softdp import problems


def check_directions(function, args, order=1, rtol=1e-5):
    """Reverse mode, and forward over reverse, against central differences."""
    rng = np.random.default_rng(0)
    both = jax.jit(jax.value_and_grad(function))
    gradient = both(args)[1]
    curvature = jax.jit(lambda direction: jax.jvp(jax.grad(function), (args,), (direction,))[1])
    for name, x in args.items():
        direction = jax.tree.map(np.zeros_like, args)
        direction[name] = np.where(np.isfinite(x), x, 0) * rng.normal(size=np.shape(x))
        step = 2e-7  # small enough for the rows to pass as rounded ones
        up, down = (both({**args, name: x + h * direction[name]}) for h in (step, -step))
        slope = np.vdot(gradient[name], direction[name])
        assert_allclose(slope, (up[0] - down[0]) / (2 * step), rtol=rtol, atol=2e-6, err_msg=name)
        if order == 2:
            for other, bent in curvature(direction).items():
                change = (up[1][other] - down[1][other]) / (2 * step)
                assert_allclose(bent, change, rtol=1e-4, atol=1e-4, err_msg=f"{name}, {other}")


@pytest.mark.parametrize(
    ("form", "horizon", "order"),
    [("dense", None, 2), ("sparse", None, 1), ("operator", None, 1), ("sparse", 3, 1)],
)
def test_solve_against_finite_differences(form, horizon, order):
    model = random_model(0, extras=True)
    table = listed(model.P)
    make = {
        "dense": lambda P: P,
        "sparse": lambda probs: softdp.Sparse(table.next_states, probs),
        "operator": lambda P: softdp.Operator(jnp.matmul, P),
    }[form]

    def loss(x):
        mdp = softdp.MDP(
            make(x["P"]), x["r"], x["gamma"], action_weights=x["w"], exit_prob=x["exit"],
            terminal=np.arange(6) == 4, horizon=horizon,
        )  # fmt: skip
        solution = softdp.solve(mdp, x["alpha"])
        parts = solution.value, solution.q[..., 0], solution.log_policy[..., 0], solution.entropy
        return sum(jnp.sin(part).sum() for part in parts)

    args = {"P": table.probs if form == "sparse" else model.P, "r": model.r, "w": model.w}
    check_directions(loss, {**args, "gamma": 0.9, "alpha": 0.7, "exit": 1 - model.P.sum(-1)}, order)


@pytest.mark.parametrize("horizon", [None, 3])
def test_evaluate_and_occupancy_against_finite_differences(horizon):
    model = random_model(1)

    def loss(x):
        mdp = softdp.MDP(x["P"], x["r"], x["gamma"], horizon=horizon)
        policy = jax.nn.softmax(x["logits"])
        result = softdp.evaluate(mdp, policy, x["alpha"])
        parts = result.value, result.q, result.entropy, softdp.occupancy(mdp, policy)
        return sum(jnp.sin(part).sum() for part in parts)

    args = {"P": model.P, "r": model.r, "gamma": 0.9, "alpha": 0.7, "logits": random_model(2).r}
    check_directions(loss, args)


def test_the_gradients_are_occupancy_and_entropy(precision):
    mdp = problems.gridworld(["." * 20] * 14 + ["." * 19 + "G"], slip=0.2)

    def start_value(rewards, alpha, init):
        return softdp.solve(mdp.replace(rewards=rewards), alpha, init=init).value @ mdp.initial

    alphas = jnp.array([0, 1e-30, 0.05, 2])
    gradients = jax.jit(jax.vmap(jax.grad(start_value, (0, 1, 2)), (None, 0, None)))
    by_reward, by_alpha, by_init = gradients(mdp.rewards, alphas, jnp.ones(300))
    assert all(np.isfinite(x).all() for x in (by_reward, by_alpha)) and not by_init.any()
    policy = softdp.solve(mdp, alphas[2:]).policy
    tolerance = 1e-7 if precision == "float64" else 2e-3
    assert_allclose(by_reward[2:], softdp.occupancy(mdp, policy), atol=tolerance)
    assert_allclose(
        by_alpha[2:], softdp.evaluate(mdp, policy).entropy @ mdp.initial, rtol=tolerance
    )
    hard = softdp.solve(mdp).value @ mdp.initial
    assert_allclose((by_reward[:2] * mdp.rewards).sum((1, 2)), [hard] * 2, rtol=tolerance)


@pytest.mark.parametrize(("size", "gamma"), [(3, 0.9), (50, 0.9999), (400, 0.9999)])
def test_a_cycle(size, gamma):
    mdp = ring(np.zeros(size), gamma).mdp("sparse")

    def first(rewards):
        return 1e-30 * softdp.solve(mdp.replace(rewards=rewards)).value[0]

    assert_allclose(jax.grad(first)(np.ones((size, 1)))[0, 0], 1e-30 / (1 - gamma**size), rtol=1e-8)


def test_a_forbidden_action(precision):
    mdp = deterministic([[0, 0]], [[1, 1]], 0.9).mdp()

    def value(rewards, alpha):
        return softdp.solve(mdp.replace(rewards=rewards), alpha).value[0]

    for mode in (jax.jacfwd, jax.jacrev):
        by_reward, by_alpha = mode(value, (0, 1))(jnp.array([[1, -np.inf]]), 0.5)
        assert_allclose(by_reward, [[10, 0]], rtol=1e-5)
        assert by_alpha == 0


def test_a_failed_lane_spoils_only_the_losses_that_use_it():
    model = goto()

    @jax.jit
    @jax.grad
    def gradient(scale, used):
        mdp = softdp.MDP(model.P, scale * model.r, np.array([0.9, 1.0, 0.9]))
        solution = softdp.solve(mdp, scale * jnp.array([0.0, 0.0, -1.0]))
        return jnp.where(used, solution.value[:, 0] + solution.log_policy[:, 0, 1], 0).sum()

    assert_allclose(gradient(1.0, np.array([True, False, False])), 18)
    assert np.isnan(gradient(1.0, np.array([True, True, False])))
    assert np.isnan(gradient(1.0, np.array([False, False, True])))


def test_vmap_of_grad_over_a_horizon():
    mdp, alphas = random_model(0).mdp(horizon=4), jnp.array([0, 0.5])
    slopes = jax.jit(jax.vmap(jax.grad(lambda alpha: softdp.solve(mdp, alpha).value[0, 0])))(alphas)
    assert_allclose(slopes, softdp.evaluate(mdp, softdp.solve(mdp, alphas).policy).entropy[:, 0, 0])


def test_at_discount_one():
    slope = jax.grad(lambda win: softdp.solve(problems.gambler(4, win=win)).value[1])(0.4)
    assert_allclose(slope, 0.8)  # V(1) = win²


def test_the_average_against_finite_differences():
    model = random_model(1)

    def loss(x):
        result = softdp.solve_average(softdp.MDP(x["P"], x["r"], 0.5), x["alpha"])
        return result.gain + jnp.sin(result.bias).sum() + result.log_policy[:, 0].sum()

    check_directions(loss, {"P": model.P, "r": model.r, "alpha": 0.7}, rtol=1e-3)


@pytest.mark.parametrize("size", [2, 70])
def test_the_gradient_of_the_gain_is_the_stationary_distribution(size, precision):
    mdp = ring(np.arange(size), 0.5).mdp("sparse")
    slope = jax.grad(lambda r: softdp.solve_average(mdp.replace(rewards=r)).gain)(mdp.rewards)
    assert_allclose(slope, 1 / size, rtol=1e-4)


def test_a_tuned_temperature():
    mdp = random_model(0).mdp()

    @jax.jit
    @jax.jacrev
    def slopes(x):
        tuned = softdp.tune_alpha(mdp.replace(rewards=x[0] * mdp.rewards), x[1])
        return jnp.stack([tuned.alpha, tuned.entropy])

    alpha, up, down = softdp.tune_alpha(mdp, [0.5, 0.5001, 0.4999]).alpha
    expected = [[alpha, (up - down) / 2e-4], [0, 1]]  # α scales with the rewards
    assert_allclose(slopes(jnp.array([1.0, 0.5])), expected, rtol=1e-5, atol=1e-7)
    assert np.isnan(slopes(jnp.array([1.0, 5.0]))[0]).all()


def test_simulate_says_what_it_cannot_differentiate():
    mdp, key = goto().mdp(), jax.random.key(0)

    def paid(rewards, logits):
        policy = jax.nn.softmax(logits)
        return softdp.simulate(key, mdp.replace(rewards=rewards), policy, 7).rewards.sum()

    assert jax.jit(jax.grad(paid))(mdp.rewards, mdp.rewards).sum() == 7
    with pytest.raises(TypeError, match="not differentiable"):
        jax.grad(jax.jit(paid), 1)(mdp.rewards, mdp.rewards)


def test_tied_actions_earn_entropy_from_the_start_of_a_horizon():
    mdp = deterministic([[0, 0]], [[1, 1]], 1.0).mdp(horizon=3)
    assert_allclose(jax.grad(lambda alpha: softdp.solve(mdp, alpha).value[0, 0])(0.0), np.log(8))
