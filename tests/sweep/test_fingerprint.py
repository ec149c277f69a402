"""Which models a store takes for the same."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from release_0_1 import forest, ragged, ring
from test_store import contents

import softdp
from softdp import MDP, Sparse
from softdp._build import event_rows
from softdp._sweep import fingerprint
from softdp._sweep.grid import Grid


def of(mdp, parities, **options):
    return fingerprint.of_models(Grid(mdp, 0.0, None, (), {}), parities, **options)


def same(stored, offered):
    theirs = of(stored, parities := io.BytesIO())
    parities.seek(0)
    return not fingerprint.differences(of(offered, parities, follow=True), theirs)


def test_the_fingerprint_never_changes():
    """Stores on users' disks hold these. The parities are given, so rounding cannot matter."""
    found = of(
        forest(horizon=2, state_names="abc"),
        io.BytesIO(bytes.fromhex("00000000e05454d428")),
        follow=True,
    )
    assert {name: digest[:16] for name, digest in found.items()} == {
        "content": "db0dee714c9af57f",
        "formats": "4bf5122f344554c5",
        "tables": "949eabae1de3dd75",
    }


def test_the_layout_of_the_transitions_does_not_matter(precision):
    dense = forest()
    rows, successors = np.asarray(dense.transitions), np.broadcast_to([2, 1, 0, 0, 1], (3, 2, 5))
    split = rows[..., [2, 1, 0, 0, 1]] * [1, 1, 0.3, 0.7, 0]
    operator = softdp.Operator(lambda p, v: p["rows"] @ v, {"rows": rows})
    for transitions in (Sparse(successors, split.astype(precision)), operator):
        assert same(dense, MDP(transitions, dense.rewards, 0.9))


def test_rounding_is_allowed_in_every_entry_of_a_large_model(precision):
    uneven, rng = ragged(), np.random.default_rng(0)
    rows = np.eye(300, k=1)
    rows[-1] = 1 / 300

    def nudged(x):
        x = np.asarray(x, precision)
        return np.where(
            x == 0, x, np.nextafter(x, rng.choice([-1e9, 1e9], x.shape).astype(x.dtype))
        )

    assert same(uneven, MDP(nudged(rows[:, None]), nudged(uneven.rewards), 0.9))
    rewards = np.array(uneven.rewards)
    rewards[1] *= 1 + 16 * np.finfo(precision).eps
    assert not same(uneven, uneven.replace(rewards=rewards))


def test_every_part_of_a_model_counts(precision):
    rare = {"fire": 1e-20, "wait": -1e30}
    for ours, theirs in [
        (rare, rare | {"fire": 1.01e-20}),
        (rare, rare | {"cut": 2.00001}),
        ({"discount": 0.99999}, {"discount": 0.99999 + 1e-9}),
        ({"discount": 1e-9}, {"discount": 2e-9}),
        ({}, {"cut": -np.inf}),
        ({}, {"initial": [0.3333, 0.3333, 0.3334]}),
        ({}, {"action_weights": [1, 1.0001]}),
        ({}, {"terminal": [True, False, False]}),
        ({}, {"state_names": "abc"}),
        ({"action_names": "ba"}, {"action_names": "ab"}),
        ({"horizon": 2}, {"horizon": 3}),
        ({"horizon": 2}, {"horizon": 2, "final_value": [0, 0, 1e-20]}),
    ]:
        assert not same(forest(**ours), forest(**theirs)), theirs
    mdp = forest()
    assert not same(mdp, MDP(mdp.transitions, mdp.rewards, 0.9, exit_prob=np.full((3, 2), 1e-20)))
    assert not same(ring(0.5), ring(0.5 + 200 * np.finfo(precision).eps))


@pytest.mark.parametrize("held", ["params", "closure", "inner call", "events"])
def test_a_tiny_probability_of_an_operator_counts(float32, held, monkeypatch):
    def model(ruin):
        """The first state's value is about −10⁹ times the chance of ruin."""
        rows = np.array([[[1, ruin]], [[0, 1]]], np.float32)
        if held == "events":
            monkeypatch.setattr(event_rows.Events, "table", lambda *_: None)
            step = lambda _, s, a, e: (s | e, -1e7 * s, jnp.where(e == 1, ruin, 1))  # noqa: E731
            return softdp.from_events(step, 2, 1, 2, 0.9)
        operator = {
            "params": softdp.Operator(jnp.matmul, rows),
            "closure": softdp.Operator(lambda _, v: (v + ruin * (v[1] - v))[:, None]),
            "inner call": softdp.Operator(jax.jit(lambda _, v: jnp.matmul(rows, v))),
        }[held]
        return MDP(operator, [[0], [-1e7]], 0.9)

    stored = model(1e-8)
    assert isinstance(stored.transitions, softdp.Operator)
    assert same(stored, model(1.0000001e-8)) and not same(stored, model(2e-8))


def test_a_regulariser_counts_near_deterministic_policies(precision):
    class Capped(softdp.Tsallis):
        """Tsallis' bonus, but lower where one action is almost certain."""

        def __init__(self, slope):
            self.slope = slope

        def bonus(self, policy):
            return jnp.minimum(super().bonus(policy), self.slope * policy.min())

    def signed(slope, parities, **options):
        grid = Grid(forest(), 0.0, None, (), {}, Capped(slope))
        return fingerprint.of_models(grid, parities, **options)

    theirs = signed(1.0, parities := io.BytesIO())
    for slope, found in [(1.0, []), (0.95, ["regulariser"])]:
        parities.seek(0)
        assert fingerprint.differences(signed(slope, parities, follow=True), theirs) == found


def test_a_store_resumes_across_rounding(tmp_path):
    def sweep(floats):
        """The middle of a step lies at four floats, so 3 and 5 round apart."""
        mdp = forest(wait=4 + floats * np.spacing(4.0))
        return softdp.sweep(mdp, alpha=[0.0, 1], store=tmp_path)["value"].values

    expected, before = sweep(3), contents(tmp_path)
    np.testing.assert_array_equal(sweep(5), expected)
    with pytest.raises(ValueError, match="another model"):
        sweep(20)
    assert contents(tmp_path) == before
