"""Each linear solver on its own, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import Model, from_mdp, random_model, ring

from benchmarks import models
from softdp._linear import banded, krylov, ordering, sparse_lu
from softdp._linear.attempt import Effort
from softdp._linear.direct import direct_solver
from softdp._linear.elimination import by_inverse, eliminate
from softdp._linear.prepared import MANY_LANES, Ordered
from softdp._linear.solve import solve
from softdp._linear.system import Request, Solvers, System
from softdp._model.mdp import arrays_of
from softdp._transitions.base import Choice

STATES = 20
ITERATIVE = Solvers(eliminates=False, callbacks=False)
either_way = pytest.mark.parametrize("transposed", [False, True])


def problem(model, transposed, form="sparse"):
    """The kernel, two lanes of weights and right-hand sides, and NumPy's answers."""
    rng = np.random.default_rng(0)
    states, actions = model.r.shape
    weights = model.gamma * rng.dirichlet(np.ones(actions), (2, states))
    rhs = rng.normal(size=(2, states))
    matrices = np.eye(states) - np.einsum("lsa,sat->lst", weights, model.P)
    truth = np.linalg.solve(matrices.mT if transposed else matrices, rhs[..., None])[..., 0]
    kernel = arrays_of(model.mdp(form)).kernel
    return kernel, jnp.asarray(weights.transpose(1, 2, 0)), jnp.asarray(rhs.T), truth.T


def system(kernel, weights, transposed, solvers=ITERATIVE, deflated=(False, False)):
    return System(kernel, Choice.of(weights), jnp.array(deflated), solvers, transposed)


@either_way
@pytest.mark.parametrize("form", ["dense", "sparse", "operator"])
def test_both_eliminations(form, transposed):
    kernel, weights, rhs, truth = problem(random_model(0, STATES), transposed, form)

    @jax.jit
    def both():
        plain = eliminate(system(kernel, weights, transposed), rhs)
        return plain, by_inverse(kernel, weights, jnp.full_like(rhs, 0.1), rhs, transposed)

    (plain, solved), exact = both()
    assert solved.all()
    assert_allclose([plain, exact], [truth, truth], atol=1e-12)


def test_the_inverse_keeps_tiny_entries_and_finds_a_class_that_never_ends():
    kernel = arrays_of(ring(np.zeros(STATES), 0.5).mdp("sparse")).kernel
    kept = np.array([1e-10, 1])
    weights, rhs = np.ones((STATES, 1, 1)) * kept, np.eye(STATES, 1) * np.ones(2)
    x = jax.jit(by_inverse, static_argnums=4)(kernel, weights, 1 - weights[:, 0], rhs, True)
    assert_allclose(x[:, 0], 1e-10 ** np.arange(STATES), rtol=1e-12)
    assert np.isnan(x[:, 1]).all()


@either_way
def test_both_factorisations(transposed):
    kernel, weights, rhs, truth = problem(random_model(0, STATES), transposed)
    flags = np.array([True, True])
    request = Request(weights, rhs, ~flags, flags, np.zeros(2), np.array([np.inf, 0.0]))
    dense = jax.jit(direct_solver(system(kernel, weights, transposed), STATES))(request)
    kernel, request = jax.tree.map(np.asarray, (kernel, request))
    host = sparse_lu.solve(kernel, request, transposed)
    for x, price in (dense, host):
        assert_allclose(x[:, 0], truth[:, 0], atol=1e-12)
        assert (price > 0).all()
    unpaid = sparse_lu.solve(kernel, request._replace(allowance=np.zeros(2)), transposed)
    assert np.isnan(unpaid[0]).all() and (unpaid[1] > 0).all()


@either_way
def test_neighbours_share_a_factorisation(transposed, monkeypatch):
    model, calls, splu = random_model(0, STATES), [], sparse_lu.splu
    monkeypatch.setattr(sparse_lu, "splu", lambda *args: calls.append(1) or splu(*args))
    kernel, weights, rhs, _ = jax.tree.map(np.asarray, problem(model, transposed))
    weights = weights[..., :1] + np.array([0, 1e-3, 2e-3, 3e-3]) * np.diff(weights)
    rhs, flags = rhs[:, [0, 1, 0, 1]] / np.abs(rhs).max(), np.ones(4, bool)
    request = Request(weights, rhs, ~flags, flags, np.full(4, 1e-10), np.full(4, np.inf))
    x = sparse_lu.solve(kernel, request, transposed)[0]
    matrices = np.eye(STATES) - np.einsum("sal,sat->lst", weights, model.P)
    assert_allclose(
        np.einsum("lts,tl->sl" if transposed else "lst,tl->sl", matrices, x), rhs, atol=1e-10
    )
    assert len(calls) == 1


@either_way
@pytest.mark.parametrize("name", ["maze", "queue", "replacement"])
def test_an_ordered_elimination(name, transposed):
    table = getattr(models, name)(10 if name == "maze" else 300, 0.999)
    kernel, weights, rhs, truth = problem(from_mdp(table.mdp()), transposed)
    ordered = Ordered.of(kernel, weights.shape[:2], MANY_LANES, jnp.ones(1), transposed)
    own = system(kernel, weights, transposed)
    assert ordered.suits(own)
    assert_allclose(
        jax.jit(lambda: ordered.solve(own, rhs, 0, jnp.ones(2, bool)))(), truth, atol=1e-8
    )


def test_a_graph_that_fills_in_is_not_ordered():
    table = models.garnet(400, 2, 3, 0.9)
    rows = np.arange(400, dtype=np.int32).repeat(6)
    assert ordering.order(400, rows, table.next_states.ravel()).length == -1


@either_way
def test_a_banded_chain_with_hubs(transposed):
    rng, states = np.random.default_rng(0), 101
    moves = (np.arange(states)[:, None] + rng.integers(-8, 9, (states, 3))) % states
    P = 0.9 * np.eye(states)[moves] + 0.1 * np.eye(states)[40]
    P[:8], P[-8:] = np.eye(states)[0], np.eye(states)[-1]
    solve = jax.jit(banded.solve, static_argnums=1)
    kernel, weights, rhs, truth = problem(Model(P, np.zeros((states, 3)), 0.999), transposed)
    assert_allclose(solve(kernel, transposed, weights[..., 0], rhs[:, 0], False), truth[:, 0])
    kernel, weights, rhs, _ = problem(random_model(0, states), transposed)
    assert np.isnan(solve(kernel, transposed, weights[..., 0], rhs[:, 0], False)).all()


def test_bicgstab_crosses_a_cycle_that_sweeps_crawl_around():
    kernel, weights, rhs, truth = problem(ring(np.zeros(STATES), 0.9999), False)
    scale, goal, wanted = np.abs(rhs).max(0), jnp.full(2, 1e-10), jnp.array([True, True])

    @jax.jit
    def run():
        precondition = functools.partial(krylov.preconditioner, system(kernel, weights, False), 2)
        swept, left = krylov.richardson(precondition(1), rhs / scale, goal, wanted, 50, 0)
        return swept, krylov.bicgstab(precondition(0.9), swept, left, goal, wanted, 400)

    swept, solved = run()
    assert (swept.size > 0.9).all() and (solved.size <= goal).all()
    assert_allclose(solved.x * scale, truth, rtol=1e-5)


@either_way
@pytest.mark.parametrize("eliminates", [False, True])
def test_a_checked_solve_with_and_without_deflation(eliminates, transposed):
    kernel, weights, rhs, truth = problem(random_model(0, STATES, gamma=0.999), transposed)

    @jax.jit
    def run(rhs):
        own = system(kernel, weights, transposed, Solvers(eliminates, False), (True, False))
        leak = jnp.full(2, 0.001)
        return solve(own, rhs, leak, 1e-10, leak > 0, Effort.none(kernel, weights.shape[:2], leak))

    x, level, passed, _ = run(rhs)
    assert passed.all() and level[1] == 0
    assert_allclose(x + level, truth, atol=1e-9 * np.abs(truth).max())
    assert not run(rhs * np.nan).passed.any()
