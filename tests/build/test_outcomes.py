"""Builders keep the rewards that depend on the outcome. Nothing here solves a model."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import softdp
from softdp import MDP, PerStep, problems
from softdp._build import event_rows
from softdp._model import outcomes as tables
from softdp._model.mdp import arrays_of
from softdp._transitions.outcomes import Averaged

P = np.array([[[0.5, 0.5], [0, 1]], [[1, 0], [0.25, 0.75]]])
R = np.array([[[10.0, -10], [7, -1]], [[2, 2], [4, 0]]])
BET = {(0, 10): 0.5, (1, -10): 0.5}


def kept(mdp):
    return arrays_of(mdp).outcomes


def row(mdp, *index):
    """The chance of each (next state, reward) of one pair, after any lanes in the index."""
    table, chances = kept(mdp), Counter()
    arrays = np.broadcast_arrays(tables.successors_of(table), table.probs, table.rewards)
    assert all(x.ndim == len(index) + 1 and np.isfinite(x).all() for x in arrays)
    assert table.probs.dtype == table.rewards.dtype == mdp.dtype
    for successor, prob, reward in zip(*(x[index].tolist() for x in arrays), strict=True):
        chances[successor, reward] += prob
    return pytest.approx(dict(+chances))


def bet(**options):
    return softdp.from_arrays(P, R, 0.9, layout="sas", **options)


def ring(form=np.asarray, size=20, **options):
    """Staying pays 1 and moving on pays 3, in a table that is stored sparse."""
    stay, move = np.eye(size), np.roll(np.eye(size), 1, 1)
    rows, rewards = [form((stay + move) / 2)], [form(stay + 3 * move)]
    return softdp.from_arrays(rows, rewards, 0.9, layout="ass", **options)


def test_every_layout_of_arrays():
    flat, pairs = (P.reshape(4, 2), R.reshape(4, 2)), {"states": [1, 0], "actions": [1, 0]}
    for mdp in (
        bet(),
        jax.jit(lambda p: softdp.from_arrays(p, R, 0.9, layout="sas"))(P),
        softdp.from_arrays(P.swapaxes(0, 1), R.swapaxes(0, 1), 0.9, layout="ass"),
        softdp.from_arrays(*map(sparse.csr_array, flat), 0.9, layout="sas"),
        softdp.from_arrays(*(x[[3, 0]] for x in flat), 0.9, layout="pairs", **pairs),
        jax.jit(lambda p, r: softdp.from_arrays(p, r, 0.9, layout="pairs", **pairs))(
            *(x[[3, 0]] for x in flat)
        ),
    ):
        assert row(mdp, 0, 0) == BET and row(mdp, 1, 1) == {(0, 4): 0.25, (1, 0): 0.75}
    for form in (np.asarray, sparse.csr_array):
        assert row(ring(form), 19, 0) == {(19, 1): 0.5, (0, 3): 0.5}


def test_rewards_that_do_not_vary_are_not_kept():
    rewards = np.where(P > 0, R[..., :1], np.array([np.nan, 99]))
    assert kept(softdp.from_arrays(P, rewards, 0.9, layout="sas")) is None
    assert kept(softdp.from_arrays(P, R[..., 0], 0.9, layout="sas")) is None
    assert kept(softdp.from_arrays([np.eye(20)], [np.eye(20)], 0.9, layout="ass")) is None


def test_an_ending_of_arrays_pays_only_a_common_reward():
    exits = np.full((2, 2), 0.5)
    mdp = softdp.from_arrays(P / 2, R, [0.5, 0.9], layout="sas", exit_prob=exits)
    assert row(mdp, 0, 0, 1) == {(1, -1): 0.5, (2, 0): 0.5}
    assert row(mdp, 0, 1, 0) == {(0, 2): 0.5, (2, 2): 0.5}
    exits = np.full((20, 1), 0.5)
    lone = softdp.from_arrays([np.eye(20) / 2], [np.eye(20)], 0.9, layout="ass", exit_prob=exits)
    assert row(lone, 3, 0) == {(3, 1): 0.5, (20, 0): 0.5}
    for build, shape in ((bet, (2, 2, 2)), (ring, (2, 20, 1))):
        timed = build(horizon=2, exit_prob=PerStep(np.full(shape, 0.5)))
        assert isinstance(kept(timed), Averaged)


def test_gymnasium_and_problems(precision):
    cliff = softdp.from_gymnasium("CliffWalkingSlippery-v1", 0.9)
    assert row(cliff, 36, 0) == {(36, -1): 1 / 3, (36, -100): 1 / 3, (24, -1): 1 / 3}
    still, slippery = (problems.gridworld(["S.G", ".X."], slip=slip) for slip in (0, 0.5))
    assert row(slippery, 1, 1) == {(2, -1): 0.5, (1, -1): 0.25, (4, -101): 0.25}
    assert jax.tree.structure(still) == jax.tree.structure(slippery)
    assert kept(slippery).probs is arrays_of(slippery).kernel.probs
    assert kept(problems.gridworld(["S.G"], slip=0.5)) is None
    assert row(problems.gambler(4), 2, 1) == {(4, 1): 0.4, (0, 0): 0.6}


def coin(chance, state, action, event):
    return 0, 10.0 - 20 * event, jnp.array([chance, 1 - chance])[event], event == action


def test_events_keep_their_rewards_and_derivatives():
    build = lambda chance: softdp.from_events(coin, 1, 2, 2, 0.9, params=chance)  # noqa: E731
    assert row(build(0.25), 0, 0) == {(1, 10): 0.25, (0, -10): 0.75}
    assert kept(build(0.0)) is None
    table, slope = jax.jit(lambda x: jax.jvp(lambda x: kept(build(x)), (x,), (1.0,)))(0.0)
    assert table.rewards[0, 0].tolist() == [10, -10] and slope.probs[0, 0].tolist() == [1, -1]
    steady = lambda x: softdp.from_events(lambda x, s, a, e: (e, x, 0.5), 2, 1, 2, 0.9, params=x)  # noqa: E731
    assert kept(jax.eval_shape(steady, 1.0)) is None


def test_an_ending_of_events_pays_their_mean_unless_it_is_sure():
    step = lambda _, s, a, e: (0, 4.0 * e, 0.25 + 0.25 * a)  # noqa: E731
    mdp = softdp.from_events(step, 1, 2, 2, 0.9, exit_prob=[[0.5, 1]])
    assert row(mdp, 0, 0) == {(0, 0): 0.25, (0, 4): 0.25, (1, 2): 0.5}
    assert row(mdp, 0, 1) == {(1, 0): 0.5, (1, 4): 0.5}


def test_a_table_that_is_too_large_is_averaged(monkeypatch):
    monkeypatch.setattr(tables, "MOST_OUTCOMES", 2)
    monkeypatch.setattr(event_rows, "CHUNK", 4)
    build = lambda **more: softdp.from_events(coin, 1, 2, 2, 0.9, **more)  # noqa: E731
    assert isinstance(kept(build(params=0.25)), Averaged) and kept(build(params=0.0)) is None
    assert row(build(params=0.25, max_table_bytes=1000), 0, 1) == {(0, 10): 0.25, (1, -10): 0.75}
    rows = sparse.lil_array(sparse.eye_array(300))
    rows[0] = 1 / 300
    mdp = softdp.from_arrays([rows.tocsr()], [np.eye(300)], 0.9, layout="ass")
    assert isinstance(kept(mdp), Averaged)


def test_a_reward_that_the_precision_cannot_hold_is_averaged(float32):
    rows, rewards = [[[1 - 1e-9, 1e-9]], [[0, 1]]], [[[0, 1e40]], [[0, 0]]]
    for options in ({}, {"exit_prob": np.zeros((2, 1))}):
        mdp = softdp.from_arrays(rows, rewards, 0.9, layout="sas", **options)
        assert isinstance(kept(mdp), Averaged)


def test_an_environment_keeps_random_rewards(monkeypatch):
    def step(key, state, action):
        return state, jnp.where(jax.random.bernoulli(key), 10.0, -10.0) * action, True

    build = lambda: softdp.from_env(lambda _: 0, step, 2, 0.9, key=jax.random.key(0)).mdp  # noqa: E731
    mdp = build()
    wins = 0.5 + float(mdp.rewards[0, 1]) / 20
    assert row(mdp, 0, 0) == {(1, 0): 1} and row(mdp, 0, 1) == {(1, 10): wins, (1, -10): 1 - wins}
    monkeypatch.setattr(tables, "MOST_OUTCOMES", 0)
    assert isinstance(kept(build()), Averaged)


def test_replace():
    mdp = bet(action_mask=[[False, True], [True, True]]).replace(action_mask=None)
    assert row(mdp, 0, 0) == BET and row(mdp.replace(discount=[0.5, 0.6]), 0, 0, 0) == BET
    timed = mdp.replace(horizon=2, discount=PerStep([0.5, 0.6]))
    assert row(timed, 0, 0, 0) == BET and row(timed.at_step(1), 0, 0) == BET
    assert row(timed.replace(horizon=None, discount=0.9), 0, 0) == BET
    for more in ({}, {"transitions": P}):
        assert kept(mdp.replace(rewards=mdp.rewards, **more)) is None
    for change in ({"transitions": P}, {"exit_prob": np.full((2, 2), 0.5)}):
        assert isinstance(kept(mdp.replace(**change)), Averaged)
        assert kept(mdp.replace(rewards=mdp.rewards).replace(**change)) is None


def test_stack():
    narrow = softdp.from_arrays(*(x.astype(np.float32) for x in (P, R)), 0.9, layout="sas")
    plain = MDP(P / 2, R[..., 0], 0.9, exit_prob=np.full((2, 2), 0.5))
    listed = MDP(softdp.Sparse(np.ones((2, 2, 1), int), np.ones((2, 2, 1))), R[..., 0], 0.9)
    for models in ([narrow, plain], [bet(), plain, listed]):
        batch = softdp.stack(models)
        assert row(batch, 0, 0, 0) == BET
        assert row(batch, 1, 0, 0) == {(0, 10): 0.25, (1, 10): 0.25, (2, 10): 0.5}
    assert row(jax.vmap(lambda mdp: mdp)(batch), 2, 0, 0) == {(1, 10): 1}
    assert isinstance(kept(softdp.stack([bet(), bet().replace(transitions=P)])), Averaged)


def test_underflow_is_flagged_in_each_lane(float32, tmp_path):
    flags = lambda mdp: arrays_of(mdp).underflow.tolist()  # noqa: E731
    faint, rewards = np.where(P > 0, P, 1e-60), R[..., 0]
    batch = MDP(np.stack([P, faint]), rewards, 0.9)
    softdp.save(tmp_path / "batch.npz", batch)
    for same in (
        batch,
        batch.replace(horizon=2),
        batch.replace(rewards=rewards),
        softdp.load(tmp_path / "batch.npz"),
        softdp.stack([MDP(P, rewards, 0.9), MDP(P, rewards, 0.9, exit_prob=faint[..., 0] * 1e-50)]),
    ):
        assert flags(same) == [False, True]
    assert not flags(MDP(faint, rewards, 0.9).replace(transitions=P))
    assert flags(jax.jit(lambda p: MDP(p, rewards, 0.9))(np.where(P > 0, P, 1e-42)))
    assert flags(softdp.from_events(coin, 1, 2, 2, 0.9, params=1e-60))


@pytest.mark.parametrize("name", ["model.npz", "model.csv"])
def test_files_keep_outcomes(tmp_path, precision, name):
    rows = [
        "state,action,next_state,probability,reward,done",
        "s,bet,,0.5,10,1",
        "s,bet,,0.5,-10,1",
    ]
    (tmp_path / "bet.csv").write_text("\n".join(rows))
    gamble = softdp.load(tmp_path / "bet.csv", 0.9)
    assert row(gamble, 0, 0) == {(1, 10): 0.5, (1, -10): 0.5}
    for mdp in (gamble, bet(), bet(terminal=[False, True]), ring()):
        softdp.save(tmp_path / name, mdp, overwrite=True)
        assert row(softdp.load(tmp_path / name), 0, 0) == row(mdp, 0, 0).expected
        assert row(softdp.load(tmp_path / name, [0.5, 0.6]), 0, 0, 0) == row(mdp, 0, 0).expected


def test_npz_versions_batches_and_time(tmp_path):
    def saved(mdp, version):
        softdp.save(tmp_path / "model.npz", mdp, overwrite=True)
        with np.load(tmp_path / "model.npz") as file:
            assert file["softdp_model"] == version
        return softdp.load(tmp_path / "model.npz")

    assert kept(saved(problems.gridworld(slip=0), 1)) is None
    averaged = bet().replace(transitions=P)
    assert isinstance(kept(saved(averaged, 3)), Averaged)
    with pytest.raises(ValueError, match="only their means"):
        softdp.save(tmp_path / "model.csv", averaged)
    timed = MDP(P, PerStep(R.T), 0.9, horizon=2)
    assert kept(saved(timed, 2)) is None
    assert row(saved(bet(horizon=2).replace(discount=PerStep([0.5, 1])), 3), 0, 0, 0) == BET
    batch = saved(softdp.stack([bet(horizon=2), timed]), 3)
    assert row(batch, 0, 1, 0, 0) == BET and row(batch, 1, 1, 0, 0) == {
        (0, -10): 0.5,
        (1, -10): 0.5,
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": R[..., 0]}, "do not agree with rewards"),
        ({"transitions": P[::-1]}, "do not agree with the transitions"),
        ({"outcome_probs": P / 2}, "a sum of 1"),
        ({"outcome_probs": -P}, "must be a probability"),
        ({"outcome_probs": P[0]}, "shape"),
        ({"outcome_probs": None}, "no outcome_probs"),
        ({"outcome_rewards": R * np.nan}, "must be finite"),
        ({"outcome_next_states": np.full(P.shape, 3)}, r"in \[0, 2\]"),
        ({"outcome_next_states": P}, "integers"),
        ({"averaged": True}, "also marked"),
    ],
)
def test_bad_outcomes_in_npz(tmp_path, change, message):
    softdp.save(path := tmp_path / "model.npz", bet())
    with np.load(path) as file:
        arrays = {name: x for name, x in (dict(file) | change).items() if x is not None}
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match=message):
        softdp.load(path)
