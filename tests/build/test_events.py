"""Events that end the episode, and rows that `from_events` finds to repeat."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from numpy.testing import assert_allclose, assert_array_equal
from oracle import Model, assert_certified

import softdp
from benchmarks import events
from softdp._build import event_rows, templates
from softdp._model.mdp import arrays_of
from softdp._transitions.base import Choice

WAYS = ["table", "operator", "sharded"]


def listed(params, state, action, event):
    """A step that looks up its outcomes in `[S, A, E]` arrays."""
    return tuple(table[state, action, event] for table in params)


def build(tables, way="table", **options):
    if way == "sharded":
        options["mesh"] = Mesh(np.array(jax.devices()), ("x",))
    room = 0 if way == "operator" else None
    sizes = tables[0].shape
    return softdp.from_events(listed, *sizes, 0.9, params=tables, max_table_bytes=room, **options)


def dense(successors, rewards, probs, done=False):
    P = np.zeros((*probs.shape[:2], len(probs)))
    s, a, _ = np.indices(probs.shape)
    np.add.at(P, (s, a, np.where(done, 0, successors)), np.where(done, 0, probs))
    return Model(P, (probs * rewards).sum(-1), 0.9)


def format_of(mdp):
    return type(arrays_of(mdp).kernel).__name__


def endings():
    """Random outcomes. Those that end have no valid successor, and one pair ends for certain."""
    rng, shape = np.random.default_rng(0), (5, 2, 4)
    done = rng.random(shape) < 0.3
    done[1, 0] = True
    successors = np.where(done, -7, rng.integers(5, size=shape))
    return [successors, rng.normal(size=shape), rng.dirichlet(np.ones(4), shape[:2]), done]


def test_blackjack():
    options = {"params": events.dealer_scores(), "initial": events.first_hands()}
    mdp = softdp.from_events(events.blackjack, events.HANDS.size, 2, 10, 1.0, **options)
    assert_allclose(softdp.solve(mdp).value @ mdp.initial, -0.04656, atol=5e-6)


@pytest.mark.parametrize("way", WAYS)
def test_an_event_that_is_done_pays_and_leads_nowhere(way):
    tables = endings()
    mdp, model, value = build(tables, way), dense(*tables), np.arange(5.0)
    assert_allclose(mdp.exit_prob, 1 - model.P.sum(-1), atol=1e-15)
    assert_allclose(softdp.q_values(mdp, value), model.q(value), atol=1e-14)

    slope = np.random.default_rng(1).normal(size=tables[2].shape)
    slope -= slope.mean(-1, keepdims=True)

    def moved(x):
        return tables[0], tables[1] * (1 + x), tables[2] + x * slope, tables[3]

    found = jax.jit(jax.grad(lambda x: softdp.q_values(build(moved(x), way), value).sum()))(0.0)
    ends = [dense(*moved(x)).q(value).sum() for x in (1e-4, -1e-4)]
    assert_allclose(found, (ends[0] - ends[1]) / 2e-4, rtol=1e-8)


def test_an_operator_draws_only_events_that_go_on():
    tables = endings()
    mdp = build(tables, "operator", initial=np.arange(5) == 0)
    step = softdp.simulate(jax.random.key(0), mdp, np.zeros(5, int), 2, episodes=4000)
    shares = np.bincount(step.states[:, 1], np.asarray(step.alive[:, 1], float), 5) / 4000
    assert_allclose(shares, dense(*tables).P[0, 0], atol=0.03)


@pytest.mark.parametrize("way", WAYS)
def test_bad_endings(way):
    for item, values, message in [
        (2, [0.5, 0.1, 0.1, 0.1], r"s=1, a=0, e\) sum to 0.8, not 1"),
        (2, [0.5, 0.5, 0.5, 0.5], r"s=1, a=0, e\) sum to 2, not 1"),
        (2, [1.0, 0.5, -0.5, 0.0], r"s=1, a=0, e=2\) returned an invalid prob, -0.5"),
        (3, [1, 2, 1, 1], r"s=1, a=0, e=1\) returned an invalid done, 2"),
        (3, [1, 1, 1, 0], r"s=1, a=0, e=3\) returned an invalid next_state, -7"),
    ]:
        tables = endings()
        tables[3] = tables[3].astype(int)
        tables[item][1, 0] = values
        with pytest.raises(ValueError, match=message):
            build(tables, way)
    with pytest.raises(ValueError, match="exit_prob cannot be given when step returns done"):
        build(endings(), way, exit_prob=np.zeros((5, 2)))


@pytest.fixture
def searched(monkeypatch):
    """Small models are searched for templates too, in several chunks."""
    monkeypatch.setattr(templates, "LEAST_ENTRIES", 0)
    monkeypatch.setattr(event_rows, "CHUNK", 2**11)


def repeating(seed=0, offsets=6):
    """Sixty states whose rows are three templates at a few offsets. The last event is done."""
    rng, pairs = np.random.default_rng(seed), (60, 4)
    moves = np.stack([rng.permutation(12) for _ in range(3)])
    moves[:, 0] = moves[:, 1]
    template = rng.integers(3, size=pairs)
    successors = moves[template] + rng.integers(offsets, size=(*pairs, 1)) * (48 // offsets)
    probs = rng.dirichlet(np.ones(12), 3)[template]
    return [successors, rng.normal(size=probs.shape), probs, np.indices(probs.shape)[2] == 11]


@pytest.mark.parametrize("offsets", [6, 48])
def test_a_pool_against_its_array(searched, monkeypatch, offsets):
    monkeypatch.setattr(templates, "LEAST_SHARING", 2)  # so that a pool can outnumber the states
    tables, rng = repeating(offsets=offsets), np.random.default_rng(0)
    kernel, P = arrays_of(build(tables)).kernel, dense(*tables).P
    assert (len(kernel.pool.probs) > 60) == (offsets == 48)
    P, value = P / P.sum(-1, keepdims=True), rng.normal(size=(60, 1))

    @jax.jit
    def answers(weights):
        chains = [kernel.chain(Choice.of(weights[..., None]), flip) for flip in (False, True)]
        products = [chain.using(lambda apply: apply(value)) for chain in chains]
        expectations = kernel.expected_next_value(value), kernel.expected_change(value)
        return *expectations, kernel.matrix(weights), *products

    for weights in (rng.random((60, 4)), np.eye(4)[rng.integers(4, size=60)]):
        matrix = np.einsum("sa,sat->st", weights, P)
        truth = P @ value, P @ value - value[:, None], matrix, matrix @ value, matrix.T @ value
        for ours, theirs in zip(answers(weights), truth, strict=True):
            assert_allclose(ours, theirs, atol=1e-13)


def test_a_pooled_model_is_solved_and_sampled(searched):
    tables = repeating()
    mdp, model = build(tables), dense(*tables)
    assert format_of(mdp) == "Pooled" and isinstance(mdp.transitions, softdp.Sparse)
    assert_certified(softdp.solve(mdp, [0, 0.5]), [model.optimal(), model.optimal(0.5)])
    walk = softdp.simulate(jax.random.key(0), mdp, np.full(60, 2), 2, episodes=100)
    goes_on = walk.alive[:, 1]
    assert goes_on.any() and np.all(model.P[walk.states[:, 0], 2, walk.states[:, 1]][goes_on] > 0)


def test_a_pooled_model_is_saved_stacked_and_sharded(searched, tmp_path):
    tables, value = [repeating(0), repeating(1), repeating(2, 4)], np.cos(np.arange(60))
    mdps, truths = [build(x) for x in tables], np.stack([dense(*x).q(value) for x in tables])
    for name in ("model.npz", "model.csv"):
        softdp.save(tmp_path / name, mdps[0])
        assert_allclose(softdp.q_values(softdp.load(tmp_path / name, 0.9), value), truths[0])
    alike, mixed = softdp.stack(mdps[:2]), softdp.stack(mdps)
    assert (format_of(alike), format_of(mixed)) == ("Pooled", "Sparse")
    softdp.save(tmp_path / "batch.npz", alike)
    for mdp in (alike, mixed, softdp.shard(alike), softdp.load(tmp_path / "batch.npz")):
        assert_allclose(softdp.q_values(mdp, value), truths[: mdp.batch_shape[0]])


def test_rows_that_only_hash_alike_stay_apart(searched):
    tables = repeating()
    tables[2][7, 1, 2:4] += 1e-12, -1e-12  # the hash reads probabilities in float32
    table = build(tables).transitions
    found = dense(np.asarray(table.next_states), 0, np.asarray(table.probs)).P
    assert_allclose(found, dense(*tables).P, rtol=0, atol=1e-15)


def test_rows_that_a_pool_would_not_serve_are_written_out(searched, monkeypatch):
    shifted, later, long = repeating(offsets=48), repeating(), repeating()
    sampled = np.linspace(0, 59, 8).astype(int)
    others = np.setdiff1d(np.arange(60), sampled)
    later[2][others] = np.random.default_rng(0).dirichlet(np.ones(12), (52, 4))
    later[2][sampled], later[0][sampled] = later[2][0, 0], later[0][0, 0]
    long[0][others] = long[0][others, :, :1]
    monkeypatch.setattr(event_rows, "CHUNK", 8 * 48)
    for tables in (shifted, later, long):
        mdp, value = build(tables), np.cos(np.arange(60))
        assert format_of(mdp) == "Sparse"
        assert_allclose(softdp.q_values(mdp, value), dense(*tables).q(value), atol=1e-14)


def test_a_bad_row_of_a_pool_is_named_unless_it_is_forbidden(searched):
    tables = repeating()
    tables[0][50, 3, 4] = 60
    with pytest.raises(ValueError, match=r"s=50, a=3, e=4\) returned an invalid next_state, 60"):
        build(tables)
    allowed = np.arange(240).reshape(60, 4) != 50 * 4 + 3
    mdp = build(tables, action_mask=allowed)
    assert format_of(mdp) == "Pooled"
    assert_array_equal(np.isfinite(softdp.q_values(mdp, np.ones(60))), allowed)
