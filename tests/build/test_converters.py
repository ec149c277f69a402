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


def listed(params, state, action, event):
    """A step that looks up its `[S, A, E]` successors, rewards and probabilities."""
    return tuple(table[state, action, event] for table in params)


def corridor(last_rewards, last_probs, last_exit=None, room=None):
    """Three states in a row. The last one's first action has these events; its second pays -5."""
    successors = np.broadcast_to(np.array([1, 2, 2])[:, None, None], (3, 2, 2))
    rewards = jnp.zeros((3, 2, 2)).at[2].set(jnp.array([last_rewards, [-5, -5]]))
    probs = jnp.full((3, 2, 2), 0.5).at[2, 0].set(jnp.array(last_probs))
    exits = None if last_exit is None else jnp.zeros((3, 2)).at[2, 0].set(last_exit)
    params = successors, rewards, probs
    return softdp.from_events(
        listed, 3, 2, 2, 0.9, params=params, exit_prob=exits, max_table_bytes=room
    )


@pytest.mark.parametrize("room", [None, 0])
def test_impossible_events_change_nothing(room):
    def concrete(rewards, probs):
        return corridor(rewards, probs, room=room).rewards[2, 0]

    for reward in (concrete, jax.jit(concrete)):
        for rewards, probs, expected in [
            *(([junk, 0.0], [0.0, 1.0], 0) for junk in (-np.inf, np.inf, np.nan, 7.0)),
            ([2.0, -np.inf], [1.0, 0.0], 2),
            ([2.0, -np.inf], [0.5, 0.5], -np.inf),
            ([2.0, -np.inf], [0.0, 0.0], -np.inf),
        ]:
            for order in (1, -1):
                assert reward(rewards[::order], probs[::order]) == expected


@pytest.mark.parametrize("room", [None, 0])
def test_a_step_that_ends_the_episode_pays(room):
    mdp = corridor([1.0, 1.0], [0.0, 0.0], 1.0, room)
    assert_allclose(softdp.solve(mdp).value, [0.81, 0.9, 1])

    def concrete(*last):
        return softdp.q_values(corridor(*last, room), np.ones(3))[2, 0]

    for q in (concrete, traced := jax.jit(concrete)):
        assert q([-np.inf, 1.0], [0.0, 0.0], 1.0) == 1
        assert q([-np.inf, -np.inf], [0.0, 0.0], 1.0) == -np.inf
        assert q([4.0, 0.0], [0.25, 0.75], 1.0) == 1
        assert q([4.0, 0.0], [0.125, 0.375], 0.5) == pytest.approx(1 + 0.9 * 0.5)
    assert np.isnan(traced([4.0, 0.0], [0.0, 0.0], 1.0))
    with pytest.raises(ValueError, match=r"s=2, a=0, e\) ends the episode.*sum to 1"):
        concrete([4.0, 0.0], [0.0, 0.0], 1.0)
    with pytest.raises(ValueError, match="not 1 - exit_prob"):
        concrete([4.0, 0.0], [0.5, 0.5], 0.5)


def test_a_forbidden_action_leaves_derivatives_finite():
    def reward(p):
        return corridor([-np.inf, 1.0], [p, 1 - p]).rewards[0, 0]

    assert jax.grad(reward)(0.5) == 0


def test_an_ending_pays_a_reward_that_all_successors_share():
    P, R = np.eye(3, k=1)[:, None], np.array([[[0, 2, 0]], [[0, 0, 0]], [[1, 1, 1]]])
    for rewards in (R, sparse.csr_array(R[:, 0])):
        mdp = softdp.from_arrays(P, rewards, 0.9, layout="sas", exit_prob=[[0], [0], [1]])
        assert_allclose(mdp.rewards[:, 0], [2, 0, 1])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint64])
def test_tuples_of_narrow_integers(dtype):
    space = softdp.TupleSpace(20, 20)
    for make in (dtype, lambda x: np.array([x], dtype), lambda x: jnp.asarray(x, dtype)):
        assert space.encode(make(19), make(19)) == 399
        assert space.encode(make(20), make(0)) == -1
        assert softdp.TupleSpace(2, 300).encode(1, make(100)) == 400
        assert softdp.TupleSpace(2, 300).decode(make(100)) == (0, 100)


def test_models_from_narrow_integers():
    index, rows = np.full((2, 1), 200, np.uint8), np.full((300, 2), 0.5)
    shared = jax.jit(lambda index: softdp.post_decision(index, rows).params)(index)
    assert shared["index"].tolist() == [[200], [200]] and np.all(shared["probs"] == 0.5)
    moves = np.full((300, 2, 1), 200, np.uint8)
    product = jax.jit(lambda moves: softdp.with_exogenous(moves, np.eye(2)).params)(moves)
    assert product["index"][:2, 0].tolist() == [400, 401]
    jump = softdp.from_events(lambda *_: (jnp.uint8(200), 0.0, 1.0), 300, 1, 1, 0.9)
    assert np.all(jump.transitions.next_states == 200)
    pairs = {"states": np.uint8([0, 0]), "actions": np.uint64([1, 0])}
    mdp = softdp.from_arrays([[1], [1]], [5, 6], 0.9, layout="pairs", **pairs)
    assert mdp.rewards.tolist() == [[6, 5]]
    for make, arguments in [
        (problems.gambler, {"goal": 255}),
        (problems.replacement, {"states": 5, "wear": 2}),
        (problems.savings, {"assets": 20, "incomes": 15}),
    ]:
        narrow = make(**{name: np.uint8(x) for name, x in arguments.items()})
        jax.tree.map(np.testing.assert_array_equal, narrow, make(**arguments))


def test_arguments_are_used_or_refused():
    for message, options in [
        ("exit_prob cannot be given", {"exit_prob": np.full((16, 4), 0.1)}),
        ("horizon is 5, but time_limit sets it to 100", {"horizon": 5, "time_limit": True}),
        ("True or False", {"time_limit": 50}),
    ]:
        with pytest.raises(ValueError, match=message):
            softdp.from_gymnasium("FrozenLake-v1", 0.9, **options)
    assert softdp.from_gymnasium("FrozenLake-v1", 0.9, horizon=100, time_limit=True).horizon == 100
    for key in ("goal", "#"):
        with pytest.raises(ValueError, match=f"the key '{key}'"):
            problems.gridworld("S#G", rewards={key: 1})


@pytest.mark.parametrize("start", [-1, 1])
def test_spaces_that_do_not_start_at_zero(start):
    env = gymnasium.Env()
    env.observation_space = gymnasium.spaces.Discrete(2, start=start)
    env.action_space = gymnasium.spaces.Discrete(2, start=5)
    env.P = {
        start + s: {5 + a: [(1.0, start + a, (1 + s) * (s == a), False)] for a in range(2)}
        for s in range(2)
    }
    mdp = softdp.from_gymnasium(env, 0.9)
    assert_same_model(mdp, Model(np.eye(2)[None].repeat(2, 0), np.diag([1.0, 2.0]), 0.9))
    assert (mdp.state_names, mdp.action_names) == ((str(start), str(start + 1)), ("5", "6"))
    del env.P[start][6]
    with pytest.raises(ValueError, match=rf"lacks P\[{start}\]\[6\]"):
        softdp.from_gymnasium(env, 0.9)


def rows_at(x):
    """`[2, 2, 2]` transitions, which stay on the host if `x` is a number."""
    return np.eye(2) + x * np.array([[[-1, 1], [0.5, -0.5]], [[-0.5, 0.5], [1, -1]]])


PAID = np.arange(8.0).reshape(2, 2, 2) ** 2
PAIRS = {"layout": "pairs", "states": [1, 0, 1], "actions": [1, 0, 0]}


def flat(x, sparsely=False):
    rows = x.reshape(4, 2)[np.array([3, 0, 2])]
    return sparse.csr_array(rows) if sparsely else rows


def coin(chance, prize, s, a, e):
    return (s + a + e) % 3, prize * s * e, jnp.where(e, chance, 1 - chance)


def events(step, params=None, room=None):
    return softdp.from_events(step, 3, 2, 2, 0.9, params=params, max_table_bytes=room)


def structured(transitions):
    return softdp.MDP(transitions, PAID[0], 0.9)


BUILDERS = {
    "dense P": lambda x: softdp.from_arrays(rows_at(x), PAID, 0.9, layout="sas"),
    "listed P": lambda x: softdp.from_arrays(list(rows_at(x)), PAID[0], 0.9, layout="ass"),
    "dense P, sparse R": lambda x: softdp.from_arrays(
        rows_at(x), sparse.csr_array(PAID.reshape(4, 2)), 0.9, layout="sas"
    ),
    "sparse P, dense R": lambda x: softdp.from_arrays(
        sparse.csr_array(rows_at(0.2).reshape(4, 2)), x * PAID, 0.9, layout="sas"
    ),
    "pairs P": lambda x: softdp.from_arrays(flat(rows_at(x)), flat(PAID), 0.9, **PAIRS),
    "pairs R": lambda x: softdp.from_arrays(flat(rows_at(0.2), True), x * flat(PAID), x, **PAIRS),
    "event chance": lambda x: events(lambda p, *sae: coin(p, 1.0, *sae), x),
    "event reward": lambda x: events(lambda p, *sae: coin(0.3, p, *sae), x),
    "event operator": lambda x: events(lambda p, *sae: coin(p, p, *sae), x, 0),
    "event closure": lambda x: events(lambda _, *sae: coin(x, x, *sae)),
    "post_decision": lambda x: structured(softdp.post_decision([[0, 1], [1, 0]], rows_at(x)[0])),
    "with_exogenous": lambda x: structured(
        softdp.with_exogenous(np.zeros((1, 2, 2), int), rows_at(x)[0])
    ),
    "random moves": lambda x: structured(
        softdp.with_exogenous(
            softdp.Sparse(np.tile([0, 1], (2, 1, 2, 1)), rows_at(x)[:, None]), [[1.0]]
        )
    ),
    "forest": lambda x: problems.forest(3, x, fire=x, mature=x, timber=x),
    "gambler": lambda x: problems.gambler(4, x, win=x),
    "garnet": lambda x: problems.garnet(jax.random.key(0), 3, discount=x),
    "gridworld": lambda x: problems.gridworld(["S.G"], x, slip=x, step_reward=x, rewards={"G": x}),
    "inventory": lambda x: problems.inventory(2, 2, x, waste_cost=9 * x, max_order=2),
    "replacement": lambda x: problems.replacement(3, x, cost=x, wear=x, increments=[x, 1 - x]),
    "savings": lambda x: problems.savings(3, 4, x, persistence=x, interest=x),
    "structured savings": lambda x: problems.savings(3, 4, persistence=x, structured=True),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_derivatives_reach_the_arguments_of_builders(name):
    def total(x):
        mdp = BUILDERS[name](x)
        q = softdp.q_values(mdp, np.arange(mdp.num_states) ** 2.0)
        return (jnp.where(mdp.action_mask, q, 0) ** 2).sum()

    slope = (total(0.3 + 1e-6) - total(0.3 - 1e-6)) / 2e-6
    assert abs(slope) > 1e-3
    assert_allclose(jax.grad(total)(0.3), slope, rtol=1e-3)
    assert_allclose(jax.jit(jax.grad(total))(0.3), slope, rtol=1e-3)


def test_traced_arguments_that_cannot_work_are_refused():
    def closing_over(x):
        return softdp.solve(events(lambda _, *sae: coin(x, x, *sae), room=0), 1.0).value.sum()

    for function in (closing_over, jax.jit(closing_over)):
        with pytest.raises(TypeError, match="Pass them in params"):
            jax.grad(function)(0.3)
    assert_allclose(jax.jit(closing_over)(0.3), closing_over(0.3))
    rows, eye = flat(rows_at(0.2)), sparse.eye_array(2)
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda s: softdp.from_arrays(rows, rows, 0.9, **PAIRS | {"states": s}))(
            np.arange(3)
        )
    with pytest.raises(TypeError, match="mixes traced and SciPy"):
        jax.jit(lambda x: softdp.from_arrays([eye, x], PAID[0], 0.9, layout="ass"))(np.eye(2))
