"""`PerStep`, `PerState`, `terminal_value` and `replace`, against plain loops in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import assert_certified, listed, random_model

import softdp
from softdp import MDP, PerState, PerStep

T, S, A = 4, 6, 3
TERMINAL, PRIZES = np.arange(S) >= 4, np.array([np.nan, 0, 0, 0, 1, -1])


def backed_up(P, r, gamma, alpha, value, terminal=False, prizes=0):
    """V and the policy, with `[S]` discounts and temperatures."""
    q, alpha = r + np.reshape(gamma, (-1, 1)) * (P @ value), np.reshape(alpha, (-1, 1))
    odds = np.exp((q - q.max(1, keepdims=True)) / np.maximum(alpha, 1e-200))
    new = q.max(1) + (alpha * np.log(odds.sum(1, keepdims=True)))[:, 0]
    return np.where(terminal, prizes, new), odds / odds.sum(1, keepdims=True)


def iterated(*arguments, **ending):
    value = np.zeros(S)
    for _ in range(3000):
        value, policy = backed_up(*arguments, value, **ending)
    return value, policy


def life_cycle():
    rng = np.random.default_rng(0)
    mask = (rng.random((T, S, A)) < 0.7) | (np.arange(A) == 1)
    gammas, alphas = rng.uniform(0.2, 1, (T, S)), rng.random((T, S)) * (np.arange(S) > 0)
    P, r = rng.dirichlet(np.ones(S), (T, S, A)), rng.normal(size=(2, T, S, A))
    return P, r, mask, gammas, alphas, np.linspace(0, 0.6, T)[:, None, None]


def induction(P, r, gammas, alphas):
    steps = [(np.where(TERMINAL, PRIZES, np.arange(S)), None)]
    for time in reversed(range(T)):
        now = P[time], r[time], gammas[time], alphas[time]
        steps.append(backed_up(*now, steps[-1][0], TERMINAL, PRIZES))
    return map(np.array, zip(*steps[:0:-1], strict=True))


def life_cycle_mdp(form="dense"):
    P, r, mask, gammas, _, deaths = life_cycle()
    table = P * (1 - deaths[..., None])
    if form == "sparse":
        table = softdp.Sparse(np.tile(np.arange(S), (S, A, 1)), table)
    return MDP(
        PerStep(table), PerStep(r), PerStep(PerState(gammas)), action_mask=PerStep(mask),
        exit_prob=PerStep(deaths), terminal=TERMINAL, terminal_value=PRIZES, horizon=T,
        final_value=np.arange(S),
    )  # fmt: skip


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_everything_changes_with_time(form, tmp_path):
    P, r, mask, gammas, alphas, deaths = life_cycle()
    mdp, alpha = life_cycle_mdp(form), PerStep(PerState(alphas))
    P = P * (1 - deaths[..., None])
    lanes = [induction(P, np.where(mask, x, -np.inf), gammas, alphas) for x in r]
    values, policies = map(np.array, zip(*lanes, strict=True))
    solution = softdp.solve(mdp, alpha)
    assert mdp.batch_shape == (2,)
    assert_allclose(solution.value, values, atol=float(solution.error_bound.max()) + 1e-15, rtol=0)
    assert_allclose(solution.policy[:, :, :4], policies[:, :, :4], atol=1e-12)
    assert_allclose(softdp.evaluate(mdp, solution.policy, alpha).value, values, atol=1e-12)

    def start(rewards):
        value = softdp.solve(mdp.replace(rewards=PerStep(rewards)), alpha).value
        return (value[:, 0] * mdp.initial).sum()

    assert_allclose(jax.grad(start)(r), softdp.occupancy(mdp, solution.policy), atol=1e-12)
    step = softdp.backup(mdp.at_step(1), values[:, 2], PerState(alphas[1]))
    assert_allclose(step, values[:, 1], atol=1e-12)
    softdp.save(tmp_path / "life.npz", mdp)
    assert np.load(tmp_path / "life.npz")["softdp_model"] == 2
    assert_allclose(softdp.solve(softdp.load(tmp_path / "life.npz"), alpha).value, values)


def test_what_does_not_change_is_kept_once_and_simulated(tmp_path):
    P, r, _, _, _, deaths = life_cycle()
    ending = {"terminal": TERMINAL, "terminal_value": PRIZES, "final_value": np.zeros(S)}
    mdp = MDP(P[0], PerStep(r[0]), 0.9, exit_prob=PerStep(deaths), horizon=T, **ending)
    assert mdp.transitions.shape == (S, A, S) and mdp.rewards.values.shape == (T, S, A)
    solution = softdp.solve(mdp)
    paths = softdp.simulate(jax.random.key(0), mdp, solution.policy, T, episodes=40_000)
    earned = paths.rewards @ 0.9 ** np.arange(T)
    assert abs(earned.mean() - solution.value[0] @ mdp.initial) < 4 * earned.std() / 200
    steady = MDP(P[0], r[0], 0.9, horizon=T)
    assert steady.batch_shape == (T,)  # an unmarked axis is a batch axis
    both = softdp.solve(softdp.stack([mdp, MDP(P[0], r[0, 0], 0.9, horizon=T)])).value
    assert_allclose(both, [solution.value, softdp.solve(steady).value[0]], atol=1e-12)

    swept = softdp.sweep(mdp, alpha=[0, 1], store=tmp_path)
    assert_allclose(swept["value"][0], solution.value, atol=1e-12)
    later = mdp.replace(rewards=PerStep(r[0] + (np.arange(T) == 2)[:, None, None]))
    for other in (later, mdp.replace(terminal_value=2 * PRIZES)):
        with pytest.raises(ValueError, match="another model"):
            softdp.sweep(other, alpha=[0, 1], store=tmp_path)


@pytest.mark.parametrize("top", [0.95, 1.0])
def test_a_discount_and_a_temperature_for_each_state(top, precision):
    model = random_model(0, S, A)
    gammas = np.array([[top, 0, 0.5, top, 0.9, 0.1], [top] * S])
    alphas, ending = np.array([0, 0.5, 0.1, 0, 2, 1]), {"terminal": TERMINAL, "prizes": PRIZES}
    mdp = MDP(model.P, model.r, PerState(gammas), terminal=TERMINAL, terminal_value=PRIZES)
    values, policies = zip(
        *(iterated(model.P, model.r, x, alphas, **ending) for x in gammas), strict=True
    )
    solution = softdp.solve(mdp, PerState(alphas))
    assert assert_certified(solution, values).max() < (1e-9 if precision == "float64" else 1e-4)
    assert_allclose(solution.policy[:, :4], np.array(policies)[:, :4], atol=1e-4)
    assert_allclose(solution.q[0, 4:], [[1] * A, [-1] * A])
    assert_allclose(
        softdp.evaluate(mdp, solution.policy, PerState(alphas)).q, solution.q, atol=1e-4
    )


def test_gradients_in_what_belongs_to_states():
    model = random_model(0, S, A)
    point = np.array([np.linspace(0.3, 0.9, S), np.linspace(0.1, 1, S), np.nan_to_num(PRIZES)])

    def loss(x):
        mdp = MDP(model.P, model.r, PerState(x[0]), terminal=TERMINAL, terminal_value=x[2])
        solution = softdp.solve(mdp, PerState(x[1]))
        return solution.value.sum() + solution.q[0, 0]

    def plain(x):
        value = iterated(model.P, model.r, x[0], x[1], terminal=TERMINAL, prizes=x[2])[0]
        return value.sum() + model.r[0, 0] + x[0, 0] * model.P[0, 0] @ value

    slope = jax.jit(jax.grad(loss))(point)
    for move in np.random.default_rng(0).normal(size=(2, *point.shape)) * 1e-6:
        assert_allclose(
            (slope * move).sum(), (plain(point + move) - plain(point - move)) / 2, rtol=1e-6
        )


def test_prizes_are_never_dropped_silently():
    P, rewards = random_model(0, S, A).P, np.array([-0.04] * 4 + [1, -1])
    with pytest.raises(ValueError, match=r"rewards\[4\] is 1, .* terminal_value"):
        softdp.from_arrays(P, rewards, 0.9, layout="sas", terminal=TERMINAL)
    mdp = softdp.from_arrays(
        P, rewards, 0.9, layout="sas", terminal=TERMINAL, terminal_value=rewards
    )
    truth = iterated(P, rewards[:, None], 0.9, 0, terminal=TERMINAL, prizes=rewards)[0]
    assert_certified(softdp.solve(mdp), truth)
    assert_allclose(softdp.backup(mdp, np.where(TERMINAL, 7, truth), 0), truth, atol=1e-12)


def test_replace_takes_every_field():
    one, other, rng = random_model(0, S, A), random_model(1, S, A), np.random.default_rng(0)
    masks = (rng.random((2, S, A)) < 0.5) | (np.arange(A) == 0)
    given = {"transitions": one.P, "rewards": one.r, "discount": 0.9, "terminal": TERMINAL}
    given["action_mask"] = masks[0]
    mdp = MDP(**given)
    for changes in [
        {"transitions": listed(other.P)}, {"terminal": TERMINAL[::-1]}, {"terminal": None},
        {"action_mask": masks}, {"action_weights": [1, 2, 3]}, {"terminal_value": PRIZES},
        {"initial": np.eye(S)[0], "state_names": "abcdef"},
        {"horizon": 3, "final_value": np.ones(S)},
    ]:  # fmt: skip
        ours, fresh = mdp.replace(**changes), MDP(**given | changes)
        for name in (
            "rewards",
            "terminal",
            "exit_prob",
            "action_weights",
            "initial",
            "terminal_value",
            "discount",
        ):
            assert_allclose(*np.broadcast_arrays(getattr(ours, name), getattr(fresh, name)))
        assert_allclose(
            jax.tree.leaves(ours.transitions)[-1], jax.tree.leaves(fresh.transitions)[-1]
        )
        assert (ours.horizon, ours.state_names) == (fresh.horizon, fresh.state_names)
    halved = MDP(one.P, one.r, 0.9).replace(exit_prob=np.full((S, A), 0.5))
    assert_certified(softdp.solve(halved), one._replace(gamma=0.45).optimal())
    with pytest.raises(ValueError, match=r"terminal\[4\] brings back"):
        jax.tree.map(jnp.asarray, mdp).replace(terminal=None)
    with pytest.raises(TypeError, match="gamma"):
        mdp.replace(gamma=0.5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": PerStep(np.zeros((T, S, A))), "horizon": None}, "rewards is PerStep.*horizon"),
        ({"rewards": PerStep(np.zeros((T + 1, S, A)))}, "rewards is PerStep.*length, 4"),
        ({"discount": PerStep([0.9, 0.9, 2, 0.9])}, r"discount\[2\] is 2"),
        ({"discount": PerState(np.linspace(0, 1.1, S))}, r"discount\[5\] is 1.1"),
        ({"discount": PerState([0.9])}, r"discount must have shape \[..., 6\]"),
        ({"terminal": PerStep(np.zeros((T, S), bool))}, "terminal cannot be PerStep"),
        ({"rewards": PerState(np.zeros((S, A)))}, "rewards cannot be PerState"),
        ({"terminal_value": np.zeros(S)}, "terminal_value needs terminal"),
        ({"terminal": TERMINAL, "terminal_value": PRIZES[::-1]}, r"terminal_value\[5\] is nan"),
        ({"rewards": np.zeros((S, A, S))}, "rewards has the shape of the transitions.*from_arrays"),
    ],
)
def test_bad_input_is_named(changes, message):
    model = random_model(0, S, A)
    given = {"transitions": model.P, "rewards": model.r, "discount": 0.9, "horizon": T}
    with pytest.raises(ValueError, match=message):
        MDP(**given | changes)
