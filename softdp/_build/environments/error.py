"""These functions estimate the error that sampling leaves in a model's start value."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from softdp._api.evaluate import evaluate
from softdp._api.occupancy import occupancy
from softdp._api.solve import solve
from softdp._build.environments.sampler import Tally
from softdp._build.environments.table import ABSENT
from softdp._model.mdp import MDP
from softdp._model.results import Solution

RESAMPLES = 8  # each costs three solves, and the bias matters where it sums many choices
# Where actions tie, half of the variance behind a resampled choice comes from the resampling, so
# the gain that it shows is 1/√2 of the bias. Elsewhere, this factor errs on the high side.
TIE_FACTOR = 2**0.5


def variance_of_start(mdp: MDP, value: ArrayLike) -> np.ndarray:
    """The `[...]` variance of the start value, were `reset` drawn once."""
    spread = _first(mdp, value) - _start_value(mdp, value)[..., None]
    return (np.asarray(mdp.initial, float) * spread**2).sum(-1)


def variance_of_steps(mdp: MDP, tally: Tally, value: ArrayLike, policy: ArrayLike) -> np.ndarray:
    """The `[...]` variance of a policy's start value to first order, were each pair drawn once.

    A draw counts by its reward and by its successor's discounted value, at each visit to its pair.
    """
    visits, later = np.asarray(occupancy(mdp, policy), float), _finite(value)
    if mdp.horizon is None:
        visits, later = visits[..., None, :, :], later[..., None, :]
    else:
        final = np.broadcast_to(_finite(mdp.final_value), _first(mdp, value).shape)[..., None, :]
        later = np.concatenate([later[..., 1:, :], final], -2)
    later = np.asarray(mdp.discount, float)[..., None, None] * later
    state, action = np.divmod(tally.pair, mdp.num_actions)
    weight, effect = visits.sum(-3)[..., state, action], np.zeros(())
    for time in range(visits.shape[-3]):
        ahead = np.where(tally.successor == ABSENT, 0, later[..., time, :][..., tally.successor])
        effect = effect + visits[..., time, :, :][..., state, action] * ahead
    effect = effect + weight * _finite(tally.reward)
    leads = np.diff(tally.pair, prepend=-1) != 0
    mean = np.add.reduceat(tally.share * effect, np.flatnonzero(leads), -1)
    between = (effect - mean[..., np.cumsum(leads) - 1]) ** 2
    return (tally.share * (between + weight**2 * _finite(tally.variance))).sum(-1)


def bias_of_optimum(
    mdp: MDP, tally: Tally, samples: int, alpha: ArrayLike, best: Solution
) -> np.ndarray:
    """The `[...]` amount that the optimal start value gains by picking actions with lucky draws.

    The model and a resampled one each prefer their own optimal policy to the other's. The two
    margins add up to what choosing gained from the resampling's noise, and they are 0 if the
    policies agree.
    """
    rng, shape, gains = np.random.default_rng(0), (mdp.num_states, mdp.num_actions), []
    for _ in range(RESAMPLES):
        other = _resampled(tally, samples, rng).model(shape, mdp.discount, horizon=mdp.horizon)
        rival = solve(other, alpha)
        gains.append(
            sum(
                _start_value(mdp, own.value)
                - _start_value(mdp, evaluate(model, foreign.policy, alpha).value)
                for model, own, foreign in ((mdp, best, rival), (other, rival, best))
            )
        )
    return TIE_FACTOR * np.mean(gains, 0)


def _resampled(tally: Tally, samples: int, rng: np.random.Generator) -> Tally:
    """A Bayesian bootstrap of the draws. It loses no outcome, so the model keeps its shapes."""
    counts = tally.share * samples
    weights = rng.gamma(counts)
    return dataclasses.replace(
        tally,
        share=weights / np.bincount(tally.pair, weights)[tally.pair],
        reward=rng.normal(tally.reward, np.sqrt(_finite(tally.variance) / counts)),
    )


def _start_value(mdp: MDP, value: ArrayLike) -> np.ndarray:
    return (np.asarray(mdp.initial, float) * _first(mdp, value)).sum(-1)


def _first(mdp: MDP, value: ArrayLike) -> np.ndarray:
    """The `[..., S]` values before the first decision."""
    return _finite(value) if mdp.horizon is None else _finite(value)[..., 0, :]


def _finite(x: Any) -> np.ndarray:
    """Zero for what is infinite, which a policy of finite value never meets."""
    return np.nan_to_num(np.asarray(x, float), posinf=0, neginf=0)
