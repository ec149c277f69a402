"""Arrays, Gymnasium, step functions, structured operators and the standard problems."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import Model, assert_certified, from_mdp, random_model
from scipy import sparse, stats

import softdp
from softdp import problems


def assert_same_model(mdp, model):
    value = np.random.default_rng(0).normal(size=len(model.r))
    assert_allclose(softdp.q_values(mdp, value), model.q(value), atol=1e-10)


def test_every_layout_gives_the_same_model():
    model = random_model(0, 40)
    paid = np.random.default_rng(0).normal(size=model.P.shape)
    model = model._replace(r=(model.P * paid).sum(-1))
    by_action, csr = model.P.swapaxes(0, 1), sparse.csr_matrix
    for P, R, layout in [
        (model.P, model.r, "sas"),
        (model.P.tolist(), np.where(model.P > 0, paid, np.nan), "sas"),
        (csr(model.P.reshape(-1, 40)), paid, "sas"),
        (sparse.coo_array(model.P), model.r, "sas"),
        (by_action, paid.swapaxes(0, 1), "ass"),
        ([csr(x) for x in by_action], model.r, "ass"),
        ([csr(x) for x in by_action], [csr(x) for x in paid.swapaxes(0, 1)], "ass"),
    ]:
        mdp = softdp.from_arrays(P, R, 0.9, layout=layout)
        assert isinstance(mdp.transitions, softdp.Sparse)
        assert_same_model(mdp, model)
    per_state = softdp.from_arrays(model.P, model.r[:, 0], 0.9, layout="sas")
    assert_same_model(per_state, model._replace(r=model.r[:, [0, 0, 0]]))
    states, actions = np.divmod(np.random.default_rng(0).permutation(120), 3)
    P, R = csr(model.P[states, actions]), model.r[states, actions]
    assert_same_model(
        softdp.from_arrays(P, R, 0.9, layout="pairs", states=states, actions=actions), model
    )


def test_full_rows_stay_dense():
    mdp = softdp.from_arrays(np.full((9, 2, 9), 1 / 9), np.zeros(9), 0.9, layout="sas")
    assert mdp.transitions.shape == (9, 2, 9)


def test_bad_arrays():
    model = random_model(0, 40)
    negative = model.P.copy()
    negative[3, 1, 7] = -1
    for message, P, R, layout in [
        (r"\[A, S, S\]", model.P, model.r, "ass"),
        ("R must have shape", model.P, model.r.T, "sas"),
        ("layout must be", model.P, model.r, "ssa"),
        (r"\[3, 1, 7\] is -1", negative, model.r, "sas"),
    ]:
        with pytest.raises(ValueError, match=message):
            softdp.from_arrays(P, R, 0.9, layout=layout)
    with pytest.raises(ValueError, match=r"actions\[1\].*already"):
        softdp.from_arrays([[1], [1]], [0, 0], 0.9, layout="pairs", states=[0, 0], actions=[0, 0])


def test_one_long_row_does_not_pad_the_others():
    model = random_model(0, 300, gamma=0.99)
    model.P[5, 1] = model.P[299, 2] = 1 / 300
    model.r[5, 1] = 10
    mdp = softdp.from_arrays(model.P, model.r, 0.99, layout="sas")
    assert sum(x.nbytes for x in jax.tree.leaves(mdp)) < 24 * np.count_nonzero(model.P)
    truth = model.optimal()
    solution = softdp.solve(mdp, method="policy_iteration")
    assert_certified(solution, truth)
    assert_allclose(
        softdp.occupancy(mdp, solution.action), model.occupancy(solution.policy, mdp.initial)
    )
    assert_same_model(softdp.MDP(mdp.transitions, mdp.rewards, 0.99), model)
    assert_same_model(jax.tree.map(lambda x: x[0], softdp.stack([mdp, model.mdp()])), model)
    reset = softdp.MDP(mdp.transitions, mdp.rewards, 0.99, initial=np.arange(300) == 5)
    step = softdp.simulate(jax.random.key(0), reset, solution.action, 1, episodes=3000)
    assert len(np.unique(step.next_states)) > 290


def test_one_successor_with_two_rewards():
    env = gymnasium.make("CliffWalking-v1", is_slippery=True)
    P, r = np.zeros((48, 4, 48)), np.zeros((48, 4))
    for pair in np.ndindex(48, 4):
        for prob, successor, reward, done in env.unwrapped.P[pair[0]][pair[1]]:
            P[pair][successor] += prob * (not done)
            r[pair] += prob * reward
    assert_same_model(softdp.from_gymnasium(env, 0.9), Model(P, r, 0.9))


def test_environments_whose_table_is_not_the_truth():
    doubled = gymnasium.wrappers.TransformReward(gymnasium.make("FrozenLake-v1"), lambda r: 2 * r)
    for message, env in [
        ("fickle", gymnasium.make("Taxi-v4", fickle_passenger=True)),
        ("table P", "Blackjack-v1"),
        ("TransformReward", doubled),
        ("cannot make", "Nowhere-v0"),
    ]:
        with pytest.raises(ValueError, match=message):
            softdp.from_gymnasium(env, 0.9)


SHELVES = softdp.TupleSpace(4, 4, 4)  # in transit, fresh, old
DEMAND = np.diff(stats.gamma(4).cdf(np.arange(100) + 0.5), prepend=0, append=1)


def restock(params, state, order, demand):
    transit, fresh, old = SHELVES.decode(state)
    kept, wasted = jnp.maximum(fresh - demand, 0), jnp.clip(fresh + old - demand, 0, old)
    cost = 3 * order + 5 * jnp.maximum(demand - fresh - old, 0) + params["waste"] * wasted + kept
    return SHELVES.encode(order, transit, kept), -cost, params["demand"][demand]


def shop(waste=7.0, tilt=0.0, **options):
    demand = DEMAND * jnp.exp(tilt * np.arange(101))
    params = {"waste": waste, "demand": demand / demand.sum()}
    return softdp.from_events(restock, 64, 4, 101, 0.99, params=params, **options)


@pytest.mark.parametrize("room", [None, 0])
def test_events_agree_with_the_structured_inventory(room):
    mdp, model = shop(max_table_bytes=room), from_mdp(shop())
    assert isinstance(mdp.transitions, softdp.Operator if room == 0 else softdp.Sparse)
    assert_same_model(problems.inventory(2, 2, max_order=3), model)
    assert_certified(softdp.solve(mdp), model.optimal())
    walk = softdp.simulate(jax.random.key(0), mdp, np.full(64, 2), 30)
    assert np.all(model.P[walk.states, 2, walk.next_states] > 0)

    def value(x):
        return softdp.solve(shop(*x, max_table_bytes=room), 0.5).value[0]

    x, steps = np.array([7.0, 0.0]), 1e-5 * np.eye(2)
    ends = [[from_mdp(shop(*(x + sign * h))).optimal(0.5)[0] for h in steps] for sign in (1, -1)]
    assert_allclose(jax.grad(value)(x), np.subtract(*ends) / 2e-5, rtol=1e-5)


def test_repeated_successors_are_merged():
    assert shop().transitions.probs.shape == (64, 4, 4)


@pytest.mark.parametrize("room", [None, 0])
def test_bad_steps(room):
    for message, step in [
        (r"s=2, a=0, e=1\) returned an invalid next_state, 3", lambda _, s, a, e: (s + e, 0, 0.5)),
        (r"e=0\) returned an invalid prob, -1", lambda _, s, a, e: (s, 0, 3.0 * e - 1)),
        (r"transitions\[0, 0\] sums to 0.8", lambda _, s, a, e: (s, 0, 0.4)),
        ("invalid reward, nan", lambda _, s, a, e: (s, jnp.nan, 0.5)),
        ("three scalars", lambda _, s, a, e: (s, 0.5)),
    ]:
        with pytest.raises(ValueError, match=message):
            softdp.from_events(step, 3, 2, 2, 0.9, max_table_bytes=room)


def test_structured_savings():
    model = from_mdp(problems.savings(12, 3))
    mdp = problems.savings(12, 3, structured=True)
    assert_certified(softdp.solve(mdp), model.optimal())
    assert_certified(softdp.solve(mdp, [0.1] * 2), model.optimal(0.1))


def test_structured_operators_with_random_parts():
    rng = np.random.default_rng(0)
    moves = softdp.Sparse(rng.integers(3, size=(3, 2, 2, 2)), rng.dirichlet([1, 1], (3, 2, 2)))
    chain = rng.dirichlet([1, 1], 2)
    own = (np.eye(3)[moves.next_states] * moves.probs[..., None]).sum(3)
    rows = softdp.Sparse(rng.integers(6, size=(4, 2)), rng.dirichlet([1, 1], 4))
    index = rng.integers(4, size=(6, 2))
    for operator, P in [
        (softdp.with_exogenous(moves, chain), np.einsum("xyaz,yw->xyazw", own, chain)),
        (
            softdp.post_decision(index, rows),
            (np.eye(6)[rows.next_states] * rows.probs[..., None]).sum(1)[index],
        ),
    ]:
        model = Model(P.reshape(6, 2, 6), rng.random((6, 2)), 0.9)
        mdp = softdp.MDP(operator, model.r, 0.9, initial=np.arange(6) == 3)
        assert_same_model(mdp, model)
        step = softdp.simulate(jax.random.key(0), mdp, np.ones(6, int), 1, episodes=4000)
        assert_allclose(
            np.bincount(step.next_states[:, 0], minlength=6) / 4000, model.P[3, 1], atol=0.03
        )
    with pytest.raises(ValueError, match=r"index\[0, 0\] is 9"):
        softdp.post_decision(index * 0 + 9, rows)


def test_gridworld():
    mdp = problems.gridworld("\n  S#G\r\n  ..X\n", 1.0)
    assert_allclose(softdp.solve(mdp).value @ mdp.initial, -103)
    with pytest.raises(ValueError, match="row 1"):
        problems.gridworld(["..", "."])
    with pytest.raises(ValueError, match=r"\['\?'\]"):
        problems.gridworld(".?G")
