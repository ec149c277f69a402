"""Bad input and the failure table."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import goto, listed, random_model

import softdp
from softdp import MDP, Sparse, Status

P, R = goto().P, goto().r
ONE = np.ones((2, 2, 1))


def changed(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


BAD_VALUES = [
    ("transitions[0, 1] sums to 0.9", {"transitions": changed(P, (0, 1), [0.4, 0.5])}),
    ("transitions[1, 0] sums to 0,", {"transitions": changed(P, (1, 0), 0)}),
    ("transitions[1, 1] sums to 1.0001", {"transitions": changed(P, (1, 1, 0), 1e-4)}),
    ("transitions[0, 1, 0] is -0.5", {"transitions": changed(P, (0, 1), [-0.5, 1.5])}),
    ("transitions[1, 0, 1] is nan", {"transitions": changed(P, (1, 0, 1), np.nan)}),
    ("next_states[1, 0, 0] is 2", {"transitions": Sparse([[[0], [1]], [[2], [1]]], ONE)}),
    ("next_states[0, 1, 0] is -1", {"transitions": Sparse([[[0], [-1]], [[0], [1]]], ONE)}),
    ("rewards[1, 0] is nan", {"rewards": changed(R, (1, 0), np.nan)}),
    ("rewards[0, 1] is inf", {"rewards": changed(R, (0, 1), np.inf)}),
    ("state[1] has no allowed action", {"action_mask": [[True, True], [False, False]]}),
    ("discount is 1.5", {"discount": 1.5}),
    ("discount is -0.1", {"discount": -0.1}),
    ("discount is nan", {"discount": np.nan}),
    ("transitions[0, 0] sums to 1, not 1 - exit_prob", {"exit_prob": [[0.5, 0], [0, 0]]}),
    ("exit_prob[0, 1] is 2", {"exit_prob": [[0, 2.0], [0, 0]]}),
    ("action_weights[0, 1] is -1", {"action_weights": [1, -1]}),
    ("initial sums to 1.1", {"initial": [0.5, 0.6]}),
    ("terminal[1] is 2", {"terminal": [0, 2]}),
]  # fmt: skip


@pytest.mark.parametrize(("message", "arguments"), BAD_VALUES)
def test_bad_values_are_named_or_flagged(message, arguments):
    arguments = {"transitions": P, "rewards": R, "discount": 0.9, **arguments}
    with pytest.raises(ValueError, match=re.escape(message)):
        MDP(**arguments)
    traced = jax.jit(lambda arguments: MDP(**arguments))(arguments)
    assert np.isnan(jax.jit(softdp.backup)(traced, np.zeros(2), 1.0)).all()


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("from_arrays", (np.full((3, 2, 2), 0.5), np.zeros((2, 3)), 0.9)),
        ("at least one state", (np.zeros((0, 2, 0)), np.zeros((0, 2)), 0.9)),
        ("at least one state", (np.zeros((2, 0, 2)), np.zeros((2, 0)), 0.9)),
        ("do not broadcast", (P, np.stack([R] * 3), [0.9, 0.8])),
        ("must be integers", (Sparse(P, P), R, 0.9)),
        ("not a rectangular", ([[[1, 0], [1]], [[1, 0], [0, 1]]], R, 0.9)),
        ("real numbers", (P, R, "0.9")),
        ("expect must return shape", (softdp.Operator(lambda _, v: v), R, 0.9)),
        ("linear", (softdp.Operator(lambda P, v: P @ v**2, P * 0 + 0.5), R, 0.9)),
    ],
)
def test_bad_forms(message, arguments):
    with pytest.raises(ValueError, match=message):
        MDP(*arguments)


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("alpha[1] is -1", {"alpha": [0.5, -1]}),
        ("alpha is inf", {"alpha": np.inf}),
        ("alpha is nan", {"alpha": np.nan}),
        ("tol is 0", {"tol": 0}),
        ("max_iter is 0", {"max_iter": 0}),
        ("init[0] is nan", {"init": [np.nan, 0]}),
        ("init must have shape", {"init": [0, 0, 0]}),
        ("method must be", {"method": "newton"}),
        ("empty", {"alpha": []}),
    ],
)
def test_bad_options(message, arguments):
    with pytest.raises(ValueError, match=re.escape(message)):
        softdp.solve(goto().mdp(), **arguments, strict=False)


def test_bad_input_raises_under_eager_grad():
    with pytest.raises(ValueError, match=r"rewards\[0, 0\] is nan"):
        jax.grad(lambda r: softdp.solve(MDP(P, r, 0.9)).value.sum())(changed(R, (0, 0), np.nan))
    with pytest.raises(ValueError, match="alpha is -1"):
        jax.grad(lambda alpha: softdp.solve(goto().mdp(), alpha).value.sum())(-1.0)


def test_an_invalid_lane_leaves_the_others_alone():
    rewards = np.stack([R, changed(R, (0, 0), np.nan), R])

    @jax.jit
    def run(rewards, alpha):
        return softdp.solve(MDP(P, rewards, 0.9), alpha, strict=False)

    solution = run(rewards, jnp.array([0.0, 0.0, -1.0]))
    assert solution.status.tolist() == [Status.CONVERGED, Status.INVALID, Status.INVALID]
    assert_allclose(solution.value, [[18, 20], [np.nan] * 2, [np.nan] * 2])
    with pytest.raises(ValueError, match=r"mdp\[1\] has invalid"):
        softdp.solve(jax.jit(lambda r: MDP(P, r, 0.9))(rewards))


def test_the_cap():
    mdp = random_model(0, gamma=0.99).mdp()

    def run(alpha=0.1, strict=True):
        return softdp.solve(mdp, alpha, method="value_iteration", max_iter=3, strict=strict)

    with pytest.raises(softdp.ConvergenceError, match="3 backups") as caught:
        run()
    assert caught.value.solution.status == Status.MAX_ITER
    assert_allclose(run(strict=False).value, caught.value.solution.value, equal_nan=False)
    traced = jax.jit(run)()
    assert traced.status == Status.MAX_ITER and np.isnan(traced.value).all()
    with pytest.raises(softdp.ConvergenceError):
        jax.grad(lambda alpha: run(alpha).value.sum())(0.1)


@pytest.mark.parametrize("method", ["auto", "value_iteration"])
def test_a_tolerance_below_the_precision(method, float32):
    model = random_model(0, 40, gamma=0.99)
    with pytest.raises(softdp.ConvergenceError, match="float64") as caught:
        softdp.solve(model.mdp(), tol=1e-9, method=method)
    reachable = float(re.search(r"reachable tolerance is ([\d.e-]+)", str(caught.value))[1])
    assert softdp.solve(model.mdp(), tol=reachable, method=method).error_bound <= reachable
    traced = jax.jit(lambda tol: softdp.solve(model.mdp(), tol=tol, method=method))(1e-9)
    assert traced.status == Status.PRECISION_LIMIT
    assert np.abs(traced.value - model.optimal()).max() <= traced.error_bound < 1e-2


def test_overflow_is_reported(float32):
    with pytest.raises(softdp.ConvergenceError, match="finite in float32"):
        softdp.solve(goto(0.999, rewards=np.full((2, 2), 1e37)).mdp())


def test_a_model_too_large_is_refused_at_once():
    size = 10**6
    huge = np.broadcast_to(1 / size, (size, 2, size))
    with pytest.raises(MemoryError, match=r"GiB.*Sparse"):
        MDP(huge, np.zeros((size, 2)), 0.9)
    with pytest.raises(softdp.TooLargeError, match=r"GiB.*Sparse"):
        softdp.from_arrays(huge, np.zeros(size), 0.9, layout="sas")
    wide = softdp.problems.forest(size)
    with pytest.raises(softdp.TooLargeError, match="sweep"):
        softdp.solve(wide, np.ones(size))


def test_a_model_is_immutable_and_keeps_its_format():
    given = P.copy()
    mdp = MDP(given, R.astype(int).tolist(), 0.9)
    given[:] = np.nan
    assert_allclose(mdp.transitions, P)
    assert isinstance(MDP(listed(P), R, 0.9).transitions, Sparse)
    with pytest.raises(dataclasses.FrozenInstanceError):
        mdp.discount = 0.5


def test_precision_follows_the_input():
    assert MDP(P.astype("f4"), R.astype("f4"), 0.9).dtype == np.float32
    assert MDP(P.astype(int), R.astype(int), 0.9).dtype == np.float64
    assert MDP(P.astype("f2"), R.astype("f2"), 0.9).dtype == np.float32


def test_a_failed_lane_has_no_action():
    solution = jax.jit(softdp.solve)(goto().mdp(), jnp.array([0.0, -1.0]))
    assert solution.action.tolist() == [[1, 1], [-1, -1]]


def test_narrow_successors_may_be_traced():
    table = Sparse(np.full((300, 1, 1), 255, np.uint8), np.ones((300, 1, 1)))
    q = jax.jit(lambda table: softdp.q_values(MDP(table, np.ones((300, 1)), 0.5), np.arange(300)))
    assert_allclose(q(table), 128.5)
