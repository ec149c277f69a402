"""The accelerator's programs, run on this device: their answers, round trips and serial steps."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import assert_certified, by_state, from_mdp, random_model, wide_model

import softdp
from benchmarks import models
from benchmarks.counter import count
from softdp import problems
from softdp._backend import blocks, profile
from softdp._model.mdp import arrays_of

pytestmark = pytest.mark.usefixtures("accelerator")


def solved(mdp, alpha, round_trips, steps):
    solution, tally = count(lambda mdp: softdp.solve(mdp, alpha, tol=1e-6), mdp)
    assert solution.converged.all()
    assert tally.round_trips <= round_trips and tally.steps <= steps, tally
    return solution


def test_the_counter_counts():
    def nested(x):
        def body(x):
            x = jax.lax.fori_loop(0, 5, lambda _, x: x + 1, x)
            return jax.lax.cond(x > 7, lambda: x + 1, lambda: x)

        return jax.lax.while_loop(lambda x: x < 12, body, x)

    result, tally = count(nested, 0)
    assert (result, tally.round_trips, tally.steps) == (17, 4 + 3, 3 + 15)


def test_a_grid():
    table = models.grid(48, 0.99, seed=1)
    solution = solved(table.mdp(), 0.2, 100, 1000)
    assert table.error(solution.value, 0.2) <= 2e-6


@pytest.mark.parametrize(
    "table",
    [models.queue(4500, 0.999), models.replacement(5500, 0.9999), models.cycle(3001, 0.999)],
)
def test_slow_chains(table):
    assert table.error(solved(table.mdp(), 0.0, 200, 2000).value) <= 2e-6


def test_an_operator_runs_its_temperatures_together():
    alphas = np.geomspace(1e-3, 10, 256)
    solution = solved(problems.savings(30, 5, structured=True), alphas, 100, 400)
    model, some = from_mdp(problems.savings(30, 5)), np.array([0, 100, 255])
    assert_allclose(solution.value[some], [model.optimal(a) for a in alphas[some]], atol=1e-6)


def test_a_sweep_in_turns(monkeypatch):
    monkeypatch.setattr(profile, "ACCELERATOR", profile.ACCELERATOR._replace(continuation_pairs=0))
    table, alphas = models.grid(10, 0.99), np.geomspace(1e-3, 10, 2048)
    alphas = np.random.default_rng(0).permutation(np.r_[alphas, 0, 0, -1, alphas[5]])
    mdp = table.mdp()

    def run(alphas, max_iter):
        return softdp.solve(mdp, alphas, tol=1e-6, max_iter=max_iter)

    solution, tally = count(run, jnp.asarray(alphas), 10_000)
    assert np.array_equal(solution.converged, alphas >= 0) and np.median(solution.iterations) <= 2
    assert tally.round_trips <= 200 and tally.steps <= 2000
    for lane in [*np.flatnonzero(alphas >= 0)[::40], *np.flatnonzero(alphas == 0)]:
        assert table.error(solution.value[lane], alphas[lane]) <= 2e-6
    capped = count(run, jnp.asarray(alphas), 3)[0]
    assert capped.iterations.max() == 3 and not capped.converged[alphas >= 0].all()


def test_policies_and_gradients_of_a_slow_chain():
    mdp = problems.replacement(600, 0.999)
    model, start = from_mdp(mdp), np.full(600, 1 / 600)
    policy = model.greedy(model.q(model.optimal(1.0)), 1.0)

    def run(mdp):
        slope = jax.grad(lambda r: softdp.solve(mdp.replace(rewards=r), 1.0).value.mean())
        return slope(mdp.rewards), softdp.evaluate(mdp, policy, 1.0), softdp.occupancy(mdp, policy)

    (slope, evaluation, visits), tally = count(run, mdp)
    assert_certified(evaluation, model.evaluate(policy, 1.0))
    assert_allclose([slope, visits], [model.occupancy(policy, start)] * 2, atol=1e-7)
    assert tally.round_trips <= 300


def test_the_other_criteria():
    walk, chain = models.grid(12, 1.0).mdp(), random_model(0, 60, gamma=1 - 1e-8)
    total, tally = count(softdp.solve, walk)
    assert_certified(total, from_mdp(walk).optimal())
    assert tally.round_trips <= 300
    average, tally = count(softdp.solve_average, chain.mdp("sparse"))
    assert_allclose(average.gain, chain.optimal().mean() * 1e-8, atol=1e-6)
    assert tally.round_trips <= 100
    ending, tally = count(softdp.solve, chain.mdp("sparse", horizon=500, final_value=np.ones(60)))
    assert ending.converged and tally.round_trips == 0


def test_each_state_is_accurate(precision):
    for seed in range(4):
        model = wide_model(seed, 60, 0.99)
        truth, scale, _, _ = by_state(model, 0)
        error = np.abs(np.asarray(softdp.solve(model.mdp("sparse")).value, float) - truth)
        assert np.all(error <= (1e-9 if precision == "float64" else 1e-4) * scale)


def test_every_product_is_exact_and_the_program_can_be_exported(float32):
    for mdp in (random_model(0, 60).mdp("operator"), problems.replacement(300)):
        flat, tree = jax.tree.flatten(mdp)
        function = jax.jit(lambda flat, tree=tree: softdp.solve(tree.unflatten(flat)).value)
        text = jax.export.export(function, platforms=["cuda"])(flat).mlir_module()
        products = re.findall(r"stablehlo\.dot_general.*", text)
        assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
        assert "callback" not in text


def test_blocks_follow_the_free_memory(monkeypatch):
    kernel, widths = arrays_of(random_model(0).mdp()).kernel, []
    for free in (2**36, 2**30):
        monkeypatch.setattr(blocks, "free_memory", lambda free=free: free)
        widths.append(blocks.Group(kernel, (), (4096,), 2**20).width)
    assert widths == [256, 16]
    with pytest.raises(softdp.TooLargeError, match="solving one lane"):
        blocks.map_groups(None, kernel, (), 0, 2**29)
