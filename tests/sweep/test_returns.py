"""The split of the start value into return and entropy."""

import json

import numpy as np
import pytest
import xarray as xr
from scipy.special import xlogy

import softdp
from softdp import MDP
from softdp._solvers import returns
from softdp._sweep import store

FIELDS = ["returns", "policy"]
MANY = np.random.default_rng(0).permutation([0, 0, 1, 1, *np.geomspace(1e-2, 1e6, 156)])


def arrays(states, seed=0):
    """A model with a terminal state, exits, a forbidden action, weights, and ties in state 1."""
    rng = np.random.default_rng(seed)
    exits, rewards = 0.1 * (rng.random((states, 3)) < 0.3), rng.normal(size=(states, 3))
    moves = rng.dirichlet(np.full(states, 0.1), (states, 3)) * (1 - exits[..., None])
    moves[1], rewards[1], exits[1], rewards[2, 0] = moves[1, 0], 1, exits[1, 0], -np.inf
    return {
        "transitions": moves,
        "rewards": rewards,
        "exit_prob": exits,
        "terminal": np.arange(states) == 0,
        "action_weights": rng.uniform(0.5, 2, (states, 3)),
        "initial": rng.dirichlet(np.ones(states)),
    }


def expected(model, discount, policy, final=None):
    """The return and the entropy of `[..., S, A]` policies, with time before S if `final`."""
    policy = np.asarray(policy, np.float64)
    policy = policy / policy.sum(-1, keepdims=True) * ~model["terminal"][:, None]
    paid = (policy * np.nan_to_num(model["rewards"], neginf=0)).sum(-1)
    steps = np.stack([paid, -xlogy(policy, policy / model["action_weights"]).sum(-1)], -1)
    chain = discount * np.einsum("...sa,sat->...st", policy, model["transitions"])
    if final is None:
        sums = np.linalg.solve(np.eye(chain.shape[-1]) - chain, steps)
    else:
        sums = np.stack([final * ~model["terminal"], 0 * final], -1)
        for time in reversed(range(policy.shape[-3])):
            sums = steps[..., time, :, :] + chain[..., time, :, :] @ sums
    return np.moveaxis(model["initial"] @ sums, -1, 0)


def check(result, reward, entropy):
    """The accuracy that the manual states, where a typical reward is about 1."""
    share = 1e-4 if result["value"].dtype == np.float32 else 1e-6
    alpha = result["alpha"].broadcast_like(result["status"]).values
    np.testing.assert_allclose(result["start_entropy"], entropy, rtol=share, atol=share)
    cancelled = np.minimum(alpha, returns.DOMINANT_BONUS) * (1 + np.abs(entropy))
    error = np.abs(result["start_return"] - reward)
    assert (error <= share * (1 + np.abs(reward) + cancelled)).all()
    total = result["start_return"] + alpha * result["start_entropy"]
    np.testing.assert_allclose(total, result["start_value"], rtol=share / 10, atol=share)
    assert (result["start_return"] == result["start_value"]).values[alpha == 0].all()


@pytest.mark.filterwarnings("ignore:.*PRECISION_LIMIT")
def test_predicted_lanes_match_a_linear_solve():
    model = arrays(60)
    result = softdp.sweep(MDP(**model, discount=0.95), alpha=MANY, tol=1e-6, fields=FIELDS)
    check(result, *expected(model, 0.95, result["policy"]))


def test_discounts_and_models():
    def model(seed):
        return MDP(**arrays(5, seed), discount=0.5)

    discounts = np.array([0.3, 0.99, 1])
    result = softdp.sweep(model, alpha=[0, 0.01], discount=discounts, seed=[0, 1], fields=FIELDS)
    for seed in (0, 1):
        lanes = result.sel(seed=seed)
        check(lanes, *expected(arrays(5, seed), discounts[:, None, None], lanes["policy"]))


def test_horizon(precision):
    model, final = arrays(5), np.arange(5.0)
    mdp = MDP(**model, discount=1.0, horizon=4, final_value=final)
    result = softdp.sweep(mdp, alpha=[0, 0.5, 1e12], fields=FIELDS)
    check(result, *expected(model, 1.0, result["policy"], final))


def test_policies_that_never_end():
    """Both actions lead from 0 to 1 and stay there. State 2 stays too, and is never reached."""
    moves = np.eye(3)[[1, 1, 2]][:, None].repeat(2, 1)

    def model(second):
        return MDP(moves, [[3.0, 3], [0, second], [0, 0]], 1.0, initial=[1, 0, 0])

    with pytest.warns(RuntimeWarning, match="2 DIVERGED"):
        result = softdp.sweep(model, alpha=[0, 1], second=[-1.0, 0.0], fields="returns")
    np.testing.assert_allclose(result["start_return"], [[3, 3], [np.nan] * 2])
    np.testing.assert_allclose(result["start_entropy"], [[np.log(2), np.inf], [np.nan] * 2])


def test_a_store_of_version_2_resumes(tmp_path):
    def run(name, fields):
        mdp = MDP(**arrays(5), discount=1.0, horizon=4, final_value=np.zeros(5))
        softdp.sweep(mdp, alpha=[0.1, 1, 10], fields=fields, store=tmp_path / name)
        return json.loads((tmp_path / name / "zarr.json").read_text())["attributes"]["softdp_store"]

    assert (run("with", ["returns"]), run("without", [])) == (2, 1)
    whole = store.read(tmp_path / "with").load()
    assert "action" not in whole.coords and "start_return" not in store.read(tmp_path / "without")
    (tmp_path / "with/start_entropy/c/0").unlink()
    assert (store.read(tmp_path / "with")["status"] == -1).all()
    run("with", ["returns"])
    xr.testing.assert_identical(store.read(tmp_path / "with"), whole)
    with pytest.raises(ValueError, match="another choice of fields"):
        run("without", ["returns"])
