"""Broadcasting, the caller's transformations, and continuation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import FORMS, Model, assert_certified, from_mdp, goto, random_model

import softdp
from softdp import problems


def test_every_axis_broadcasts():
    models = [random_model(seed) for seed in range(2)]
    rewards = np.stack([random_model(seed).r for seed in range(3)])
    gammas, alphas = np.array([0.5, 0.99]), np.array([0, 0.3])
    P = np.stack([model.P for model in models])
    mdp = softdp.MDP(P[:, None], rewards, gammas[:, None, None])
    solution = softdp.solve(mdp, alphas[:, None, None, None])
    assert solution.q.shape == solution.policy.shape == (2, 2, 2, 3, 6, 3)
    assert mdp.transitions.size == P.size
    for a, g, m, r in np.ndindex(2, 2, 2, 3):
        truth = Model(P[m], rewards[r], gammas[g]).optimal(alphas[a])
        assert np.abs(solution.value[a, g, m, r] - truth).max() <= solution.error_bound[a, g, m, r]


@pytest.mark.parametrize("states", [6, 40])
def test_many_models_by_stack_and_by_vmap(states):
    models = [random_model(seed, states, gamma=0.99, extras=seed % 3 == 0) for seed in range(37)]
    batch = softdp.stack(model.mdp() for model in models)
    alphas = np.arange(37) % 2 * 0.2
    truth = [model.optimal(alpha) for model, alpha in zip(models, alphas, strict=True)]
    assert_certified(softdp.solve(batch, alphas, tol=1e-8), truth)
    if states == 6:
        assert_certified(jax.vmap(softdp.solve)(batch, alphas), truth)


def test_stack_unifies_formats_and_checks_sizes():
    a, b = random_model(0), random_model(1)
    mixed = softdp.stack([a.mdp("sparse"), b.mdp(terminal=np.zeros(6, bool))])
    assert_certified(softdp.solve(mixed), [a.optimal(), b.optimal()])
    with pytest.raises(ValueError, match=r"mdps\[1\]"):
        softdp.stack([a.mdp(), goto().mdp()])
    with pytest.raises(ValueError, match="stacked"):
        softdp.stack([a.mdp(), b.mdp("operator")])


def test_vmap_over_a_batch_built_with_one_discount():
    models = [random_model(seed) for seed in range(3)]
    batch = softdp.MDP(np.stack([m.P for m in models]), np.stack([m.r for m in models]), 0.9)
    assert_certified(jax.vmap(softdp.solve)(batch), [model.optimal() for model in models])


def test_garnets_from_a_batch_of_keys():
    keys = jax.random.split(jax.random.key(0), 3)
    batch = jax.vmap(lambda key: problems.garnet(key, 10))(keys)
    truth = [from_mdp(problems.garnet(key, 10)).optimal(0.1) for key in keys]
    assert_certified(softdp.solve(batch, 0.1), truth)


def test_nested_vmap_and_scan():
    model, alphas = random_model(0), jnp.array([0.0, 0.1, 1.0])
    mdp = model.mdp()

    def warm(rewards):
        def step(value, alpha):
            solution = softdp.solve(mdp.replace(rewards=rewards), alpha, init=value)
            return solution.value, solution

        return jax.lax.scan(step, jnp.zeros(6), alphas)[1]

    scales = np.array([[1.0, 2.0], [3.0, 4.0]])
    solution = jax.jit(jax.vmap(jax.vmap(warm)))(scales[..., None, None] * model.r)
    truth = [model._replace(r=k * model.r).optimal(float(a)) for k in scales.flat for a in alphas]
    assert_certified(solution, np.reshape(truth, (2, 2, 3, 6)))


def test_the_block_sizes_of_an_accelerator(accelerator):
    """The wide blocks and vmapped groups that a GPU gets, run on this device."""
    models, alphas = (
        [random_model(seed, 41, gamma=0.99) for seed in range(9)],
        np.linspace(0, 1, 50),
    )
    batch = softdp.stack(model.mdp("sparse") for model in models)

    def total(alphas):
        solution = softdp.solve(batch, alphas[:, None])
        return solution.value[:, 4].sum(), solution

    slopes, solution = jax.grad(total, has_aux=True)(alphas)
    assert_certified(solution, [[model.optimal(alpha) for model in models] for alpha in alphas])
    ends = [models[4].optimal(1 + step).sum() for step in (1e-5, -1e-5)]
    assert_allclose(slopes[-1], (ends[0] - ends[1]) / 2e-5, rtol=1e-6)


def test_lanes_over_several_blocks():
    model = random_model(0, gamma=0.0)
    gammas = np.linspace(0, 0.99, 300)
    solution = softdp.solve(model.mdp().replace(discount=gammas), 0.1)
    assert_certified(solution, [model._replace(gamma=gamma).optimal(0.1) for gamma in gammas])


def test_continuation_on_awkward_grids(precision):
    """Entropy overtakes the exit near α = 0.72, where V*(α) bends sharply."""
    with jax.enable_x64(True):
        model = from_mdp(problems.gridworld(["......"] * 5 + [".....G"], 0.99, slip=0.2))
    rng = np.random.default_rng(0)
    smooth = np.geomspace(1e-3, 10, 1500)
    repeated = rng.choice(np.r_[0, 0, 1e-30, 1e4, rng.random(40)], 1500)
    for alphas in (smooth, repeated, rng.random(1500), np.zeros(1500), np.linspace(2, 0, 1500)):
        solution = softdp.solve(model.mdp("sparse"), alphas)
        some = np.r_[0, 1499, rng.integers(1500, size=25)]
        truth = np.array([model.optimal(alpha) for alpha in alphas[some]])
        error = assert_certified(jax.tree.map(lambda x, some=some: x[some], solution), truth)
        assert np.all(error <= (1e-9 if precision == "float64" else 1e-4) * np.abs(truth).max(1))
        assert solution.converged.all()


def test_continuation_saves_work_and_crosses_other_axes():
    model, alphas = random_model(0, 40), np.geomspace(1e-2, 10, 2000)
    alphas[7] = -1
    mdp = model.mdp("sparse").replace(discount=np.array([0.9, 0.99]))
    solution = jax.jit(jax.vmap(lambda alpha: softdp.solve(mdp, alpha, tol=1e-6)))(alphas)
    assert np.flatnonzero(~solution.converged.all(1)).tolist() == [7]
    assert np.median(solution.iterations) == 1
    for lane in (6, 8, 1234):
        truth = [model._replace(gamma=gamma).optimal(alphas[lane]) for gamma in (0.9, 0.99)]
        assert_allclose(solution.value[lane], truth, atol=1e-6, rtol=0)


@pytest.mark.parametrize("axis", ["discount", "rewards", "both", "transitions", "unrelated"])
def test_continuation_follows_any_axis(axis):
    model, other, lanes = random_model(0, 100), random_model(1, 100), 1100
    share, alpha = np.linspace(0, 1, lanes), np.full(1, 0.3)
    if axis == "discount":
        model = model._replace(gamma=np.random.default_rng(0).permutation(0.5 + 0.49 * share))
    elif axis == "both":
        model, alpha = model._replace(gamma=0.8 + 0.1 * share[::5]), np.linspace(1, 0, 5)[:, None]
    elif axis == "transitions":
        model = model._replace(P=model.P + share[::10, None, None, None] * (other.P - model.P))
    elif axis == "rewards":
        model = model._replace(r=model.r + share[:, None, None] * other.r)
    else:
        model = model._replace(r=np.random.default_rng(0).normal(size=(lanes, *model.r.shape)))
    solution = softdp.solve(softdp.MDP(model.P, model.r, model.gamma), alpha, tol=1e-6)
    assert (np.median(solution.iterations) == 1) == (axis != "unrelated")
    batch = solution.status.shape
    for lane in list(np.ndindex(batch))[:: solution.status.size // 12]:
        P, r, gamma, own = (
            np.broadcast_to(x, batch + np.shape(x)[np.ndim(x) - core :])[lane]
            for x, core in ((model.P, 3), (model.r, 2), (model.gamma, 0), (alpha, 0))
        )
        truth = model._replace(P=P, r=r, gamma=gamma).optimal(own)
        assert_certified(jax.tree.map(lambda x, lane=lane: x[lane], solution), truth)


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_one_policy_with_many_rewards_shares_a_factorisation(form):
    model, rng = random_model(0, 60, gamma=0.999), np.random.default_rng(0)
    rewards, policy = rng.normal(size=(300, 60, 3)), rng.dirichlet(np.ones(3), 60)
    gammas = np.where(np.arange(300) == 7, 0.5, 0.999)
    mdp = model.mdp(form).replace(rewards=rewards, discount=gammas)
    result = softdp.evaluate(mdp, policy, tol=1e-6)
    slope = jax.grad(lambda r: softdp.evaluate(mdp.replace(rewards=r), policy).value[:, 0].sum())
    slopes = slope(rewards)
    assert np.median(result.iterations) == 1
    for lane in (0, 7, 299):
        own = model._replace(r=rewards[lane], gamma=gammas[lane])
        assert_certified(jax.tree.map(lambda x, lane=lane: x[lane], result), own.evaluate(policy))
        assert_allclose(slopes[lane], own.occupancy(policy, np.eye(60)[0]), rtol=1e-7)


def test_many_rewards_of_a_large_slow_chain_take_one_backup_each():
    mdp = softdp.problems.gridworld(["." * 34] * 34, 0.999, slip=0.2)
    rewards = np.random.default_rng(0).random((6, mdp.num_states, 1)) * np.ones(4)
    discounts = np.array([0.999] * 5 + [0.9])  # the last lane cannot use the others' factors
    uniform = np.full((mdp.num_states, 4), 0.25)
    result = softdp.evaluate(mdp.replace(rewards=rewards, discount=discounts), uniform, tol=1e-7)
    ahead = np.asarray(result.value)[:, np.asarray(mdp.transitions.next_states)]
    expected = (ahead * np.asarray(mdp.transitions.probs)).sum(-1).mean(-1)
    assert_allclose(result.value, rewards[..., 0] + discounts[:, None] * expected, atol=1e-7)
    assert result.iterations[:5].tolist() == [1] * 5 and result.iterations[5] > 1


@pytest.mark.parametrize("batched", ["P", "r", "gamma"])
def test_vmap_maps_only_what_is_batched(batched):
    one, other = random_model(0), random_model(1, gamma=0.5)
    models = [one, one._replace(**{batched: getattr(other, batched)})]
    fields = one._replace(**{batched: np.stack([getattr(m, batched) for m in models])})
    mdp = softdp.MDP(fields.P, fields.r, fields.gamma)
    assert mdp.transitions.size == fields.P.size and isinstance(mdp, softdp.MDP)
    for solve in (jax.vmap(softdp.solve), jax.jit(jax.vmap(softdp.solve))):
        assert_certified(solve(mdp), [model.optimal() for model in models])


def test_nested_vmap_over_a_model_that_shares_arrays():
    model, gammas = random_model(0), np.array([0.5, 0.7, 0.9])
    mdp = softdp.MDP(model.P, np.stack([model.r, -model.r])[:, None], gammas)
    swapped = jax.vmap(jax.vmap(lambda one: softdp.solve(one).value), 1, 1)(mdp)
    assert_allclose(swapped, softdp.solve(mdp).value)
    rebuilt = jax.vmap(lambda row: row)(mdp)
    assert rebuilt.batch_shape == (2, 3)
    assert jax.vmap(lambda _, one: one.discount, (0, None))(gammas, mdp).shape == (3, 2, 3)


@pytest.mark.parametrize("form", ["dense", "sparse", "operator"])
def test_a_stack_of_both_precisions_keeps_true_bounds(form):
    wide = random_model(0, gamma=0.99)
    narrow = wide._replace(P=wide.P.astype("f4"), r=wide.r.astype("f4"))
    transitions = FORMS[form](narrow.P)
    batch = softdp.stack([softdp.MDP(transitions, narrow.r, 0.99), wide.mdp(form)])
    rows = narrow.P.astype(float)
    exact = Model(rows / rows.sum(-1, keepdims=True), narrow.r.astype(float), 0.99)
    solution = softdp.solve(batch)
    assert_certified(solution, [exact.optimal(), wide.optimal()])
    assert batch.dtype == np.float64 and solution.error_bound[1] < 1e-9


def test_every_backup_of_a_sweep_counts():
    corridor = problems.gridworld(["." * 299 + "G"])
    alphas = np.geomspace(1e-3, 1e-2, 64)
    capped, free = (
        softdp.solve(corridor, alphas, method="value_iteration", max_iter=cap, strict=False)
        for cap in (3, 10_000)
    )
    assert (capped.status == softdp.Status.MAX_ITER).all() and (capped.iterations == 3).all()
    assert free.converged.all() and free.iterations.max() >= 299
