"""Other regularisers, risk and constraints, against bisection, plain loops and a linear program."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import Model, assert_certified, goto, random_model
from scipy import optimize, special

import softdp
from benchmarks.counter import count
from softdp import Status, Tsallis, problems


def sparsemax(q, alpha):
    """The value and the policy, with the threshold found by bisection."""
    if alpha == 0:
        return q.max(-1), np.eye(q.shape[-1])[q.argmax(-1)]
    z = np.maximum((q - q.max(-1, keepdims=True)) / alpha, -2)
    low, width = np.full((len(z), 1), -1.0), 1.0
    for _ in range(60):
        width /= 2
        low += width * (np.maximum(z - low - width, 0).sum(-1, keepdims=True) >= 1)
    policy = np.maximum(z - low, 0)
    return q.max(-1) + alpha * ((policy * z).sum(-1) + (1 - (policy**2).sum(-1)) / 2), policy


def risky_q(model, value, risk):
    exits = np.maximum(1 - model.P.sum(-1, keepdims=True), 0)
    P = np.concatenate([model.P, exits * (exits.max() > 1e-9)], -1)
    ahead = np.append(value, 0)
    mean = P @ ahead
    if abs(risk) < 1e-6:
        return model.r + model.gamma * (
            mean - risk / 2 * (P * (ahead - mean[..., None]) ** 2).sum(-1)
        )
    return model.r - model.gamma / risk * special.logsumexp(-risk * ahead, -1, P)


def iterated(backup, states, steps=130):
    value = np.zeros(states)
    for _ in range(steps):
        value = backup(value)
    return value


@pytest.mark.parametrize("actions", [3, 20])
def test_tsallis(actions, precision):
    model, alphas = random_model(0, 6, actions, gamma=0.75), [0, 1e-20, 0.5, 30]
    model = model._replace(r=np.where(np.eye(6, actions) > 0, -np.inf, model.r))
    truth = [iterated(lambda v, a=a: sparsemax(model.q(v), a)[0], 6) for a in alphas]
    solution = softdp.solve(model.mdp(), alphas, regulariser=Tsallis())
    assert assert_certified(solution, truth).max() < (1e-8 if precision == "float64" else 1e-3)
    policy = sparsemax(model.q(truth[2]), 0.5)[1]
    assert_allclose(solution.policy[2], policy, atol=1e-4)
    assert np.array_equal(solution.policy[2] == 0, policy == 0) and (policy == 0).sum() > 6


class Doubled(softdp.Regulariser):
    def __init__(self, factor=2.0, offset=0.0):
        self.factor, self.offset = factor, offset

    def bonus(self, policy):
        return self.offset - 2 * jnp.sum(policy * jnp.log(jnp.where(policy > 0, policy, 1)))

    def policy(self, q, alpha):
        return jax.nn.softmax(q / (self.factor * alpha))


def test_a_regulariser_of_ones_own_is_checked(precision):
    model = random_model(0, extras=True)._replace(w=1.0)
    solution = jax.jit(lambda mdp: softdp.solve(mdp, np.array([0, 0.2]), regulariser=Doubled()))(
        model.mdp()
    )
    assert_certified(solution, [model.optimal(0), model.optimal(0.4)])
    for wrong, message in [(Doubled(2.2), "beats its own"), (Doubled(offset=1), "must be 0")]:
        with pytest.raises(ValueError, match=f"regulariser Doubled .*{message}"):
            softdp.solve(model.mdp(), 0.2, regulariser=wrong)


def test_tsallis_everywhere_else(tmp_path):
    model, sparse = random_model(0, gamma=0.75), {"regulariser": Tsallis()}
    mdp, truth = model.mdp(), iterated(lambda v: sparsemax(model.q(v), 2)[0], 6)
    policy = sparsemax(model.q(truth), 2)[1]
    assert_allclose(softdp.soft_policy(model.q(truth), 2, **sparse), policy, atol=1e-14)
    assert_allclose(softdp.backup(mdp, truth, 2, **sparse), truth, atol=1e-12)
    evaluation = softdp.evaluate(mdp, policy, 2, **sparse)
    slope = jax.grad(lambda alpha: softdp.solve(mdp, alpha, **sparse).value[0])(2.0)
    assert_allclose([evaluation.value[0], slope], [truth[0], evaluation.entropy[0]], rtol=1e-8)
    ending = softdp.solve(model.mdp(horizon=3), 2, **sparse).value[0]
    assert_allclose(ending, iterated(lambda v: sparsemax(model.q(v), 2)[0], 6, 3), atol=1e-12)
    target = (1 - (policy**2).sum(1)).mean() / 2
    assert_allclose(softdp.tune_alpha(mdp, target, **sparse).alpha, 2, rtol=1e-5)
    swept = softdp.sweep(mdp, alpha=[0, 2], store=tmp_path, fields=["returns"], **sparse)
    assert_allclose(swept["start_return"][1], evaluation.returns.mean(), rtol=1e-5)
    with pytest.raises(ValueError, match="another regulariser"):
        softdp.sweep(mdp, alpha=[0, 2], store=tmp_path, fields=["returns"])
    with pytest.raises(ValueError, match="Tsallis takes no action weights"):
        softdp.solve(model.mdp(action_weights=[1, 2, 3]), 1, **sparse)


@pytest.mark.parametrize(("states", "form"), [(6, "dense"), (60, "dense"), (60, "sparse")])
def test_risk(states, form, precision):
    model = random_model(0, states, gamma=0.75, extras=True)._replace(w=1.0)
    # A dense table takes another path while every lane's θV is moderate.
    for risks in np.array([[-3000, -1e-9, 0, 2, 3000], [-1, -1e-9, 0, 1e-7, 2]]):
        truth = [iterated(lambda v, x=x: risky_q(model, v, x).max(1), states) for x in risks]
        solution = softdp.solve(model.mdp(form), risk=risks)
        error = np.abs(solution.value - np.array(truth)).max(1)
        assert solution.converged.all() and np.all(error <= solution.error_bound + 1e-13)
        assert error.max() < (1e-9 if precision == "float64" else 1e-4)


def test_risk_has_gradients_a_horizon_and_a_sweep(tmp_path):
    model = random_model(0, gamma=0.75)

    def plain(scale, risk, steps=130):
        own = model._replace(r=scale * model.r)
        return iterated(lambda v: 0.3 * special.logsumexp(risky_q(own, v, risk) / 0.3, 1), 6, steps)

    def value(x):
        return softdp.solve(model.mdp().replace(rewards=x[0] * model.r), 0.3, risk=x[1]).value[0]

    slope = jax.jit(jax.grad(value))
    for point in np.array([[1, 0.0], [1, 2]]):
        moves = [(plain(*point + h)[0] - plain(*point - h)[0]) / 2e-4 for h in 1e-4 * np.eye(2)]
        assert_allclose(slope(point), moves, rtol=1e-6)
    assert_allclose(softdp.solve(model.mdp(horizon=3), 0.3, risk=2).value[0], plain(1, 2, 3))
    risks = np.linspace(-1, 1, 201)
    swept = softdp.sweep(model.mdp(), alpha=0.3, risk=risks, tol=1e-6, store=tmp_path)
    assert_allclose(swept["value"].sel(risk=1), plain(1, 1), atol=1e-6)
    assert np.median(swept["iterations"]) == 1
    with pytest.raises(ValueError, match="another grid"):
        softdp.sweep(model.mdp(), alpha=0.3, tol=1e-6, store=tmp_path)


@pytest.mark.parametrize("risk", [2.0, 1e-10])
def test_a_huge_value_spoils_no_other_state_under_risk(risk):
    small = random_model(0, 2, 2, gamma=0.75)
    P = np.pad(small.P, [(0, 1), (0, 0), (0, 1)]) + np.eye(3)[2, :, None, None] * np.eye(3)[2]
    solution = softdp.solve(Model(P, np.r_[small.r, [[-1e11] * 2]], 0.75).mdp(), risk=risk)
    truth = iterated(lambda v: risky_q(small, v, risk).max(1), 2)
    assert_allclose(solution.value[:2], truth, atol=1e-9)


@pytest.mark.parametrize("objective", [{"risk": 0.2}, {"regulariser": Tsallis()}])
def test_objectives_keep_to_the_accelerators_budgets(objective, accelerator):
    mdp = problems.gridworld(["." * 20] * 19 + ["." * 19 + "G"], 0.99, slip=0.2)
    solution, tally = count(lambda x: softdp.solve(x, 0.1, tol=1e-6, **objective), mdp)
    assert solution.converged and tally.round_trips <= 100 and tally.steps <= 1000, tally


def test_risk_is_refused_where_it_has_no_meaning():
    with pytest.raises(ValueError, match=r"risk\[1\] is nan"):
        softdp.solve(goto().mdp(), risk=[0, np.nan])
    with pytest.raises(ValueError, match="an Operator"):
        softdp.solve(goto().mdp("operator"), risk=1)
    with pytest.raises(ValueError, match="risk needs a discount below 1"):
        softdp.solve(problems.gambler(), risk=1)


def linear_program(model, costs, budgets):
    states, actions = model.r.shape
    flow = np.eye(states).repeat(actions, 1) - model.gamma * model.P.reshape(-1, states).T
    start = np.full(states, 1 / states)
    return optimize.linprog(-model.r.ravel(), costs.reshape(len(costs), -1), budgets, flow, start)


def test_constraints_match_a_linear_program(precision):
    model, rng = random_model(0, 20), np.random.default_rng(0)
    costs, budgets = (
        rng.random((3, 20, 3)),
        np.r_[rng.uniform(3.3, 6, (30, 3)), [[9, 9, 9], [1, 9, 9]]],
    )
    solution = softdp.solve_constrained(model.mdp(), costs, budgets, strict=False)
    solution, close = jax.tree.map(np.asarray, solution), 1e-6 if precision == "float64" else 2e-3
    for lane, budget in enumerate(budgets):
        answer = linear_program(model, costs, budget)
        assert solution.status[lane] == (Status.CONVERGED if answer.success else Status.INFEASIBLE)
        if answer.success:
            visits = model.occupancy(solution.policy[lane].astype(float), np.full(20, 1 / 20))
            assert np.all((visits * costs).sum((1, 2)) <= budget + close / 10)
            assert -answer.fun - solution.value[lane] <= solution.gap[lane] + 1e-12 < 10 * close
            assert_allclose(
                [(visits * model.r).sum(), solution.value[lane]], -answer.fun, atol=close
            )
            if precision == "float64":
                assert_allclose(solution.prices[lane], -answer.ineqlin.marginals, atol=1e-5)
    assert 2 < (solution.status == Status.INFEASIBLE).sum() < 20


def test_the_gradient_in_a_budget_is_its_price():
    model = random_model(0)
    costs = np.random.default_rng(0).random((1, 6, 3))

    @jax.jit
    def solved(budget):
        solution = softdp.solve_constrained(model.mdp(), costs, budget[None], 0.5)
        return solution.value, solution

    def dual(price):
        return model._replace(r=model.r - price * costs[0]).optimal(0.5).mean() + 4 * price

    best = optimize.minimize_scalar(dual, (0, 1), tol=1e-10)
    (value, solution), slope = jax.value_and_grad(solved, has_aux=True)(jnp.array(4.0))
    assert best.x > 0 and abs(value - best.fun) <= solution.gap < 1e-7
    assert_allclose([slope, solution.prices[0]], best.x, rtol=1e-4)


def test_impossible_budgets_name_the_least_cost():
    mdp, costs = goto().mdp(horizon=2, terminal=[False, False]), [[[1, 2], [3, 3]]]
    with pytest.raises(softdp.ConvergenceError, match=r"least reachable costs are \[2\.9\]"):
        softdp.solve_constrained(mdp, costs, [2.5])
    assert_allclose(softdp.solve_constrained(mdp, costs, [2.9]).value, (1.9 + 0.9) / 2, atol=1e-6)
    with pytest.raises(ValueError, match=r"budgets must have shape \[..., 1\]"):
        softdp.solve_constrained(mdp, costs, [1, 2])


def test_averse_newton_steps_do_not_cycle():
    """Each model is all but a game between the agent and a hostile chance."""
    models = [random_model(seed, 5, 2, gamma=0.99) for seed in range(400)]
    P = np.stack([model.P for model in models])
    solution = softdp.solve(softdp.MDP(P, np.stack([model.r for model in models]), 0.99), risk=50.0)
    for model, value in zip(models, np.asarray(solution.value), strict=True):
        assert_allclose(risky_q(model, value, 50).max(1), value, atol=1e-8)


def test_the_command_line_takes_the_objective(tmp_path):
    softdp.save(tmp_path / "model.npz", random_model(0, gamma=0.75).mdp())
    options = ["--alpha", "2", "--regulariser", "tsallis", "--risk", "0.5", "--json"]
    command = [sys.executable, "-m", "softdp", "solve", tmp_path / "model.npz", *options]
    settings = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    printed = json.loads(subprocess.check_output(command, env=settings))
    model = random_model(0, gamma=0.75)
    truth = iterated(lambda v: sparsemax(risky_q(model, v, 0.5), 2)[0], 6)
    assert_allclose(printed["value"], truth, atol=1e-8)
