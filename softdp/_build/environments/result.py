"""`Explored` is an environment's model, with the way from its states to the model's."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from softdp._api.evaluate import evaluate
from softdp._api.occupancy import occupancy
from softdp._api.solve import solve
from softdp._build.environments.dynamics import Encoding
from softdp._build.environments.sampler import Tally
from softdp._build.environments.table import ABSENT, Table
from softdp._build.environments.words import is_key
from softdp._core.records import record, static
from softdp._model.mdp import MDP


@record
class Explored:
    """The result of `from_env` and `from_gymnax`. It is a pytree.

    Attributes:
        mdp: the model. Its states are those in which the agent acts; endings are `exit_prob`.
        states: the environment's state for each of them, with a leading axis of length S.
        exact_steps: whether every step was proved to be the same for all keys.
        exact_start: the same for `reset`, and so for `mdp.initial`.
        samples: the draws behind each random pair of a state and an action.
        start_samples: the draws behind `mdp.initial`.
    """

    mdp: MDP
    states: Any
    _table: Table
    _tally: Tally
    _encoding: Encoding = static()
    exact_steps: bool = static()
    exact_start: bool = static()
    samples: int = static()
    start_samples: int = static()

    @property
    def exact(self) -> bool:
        """Whether the whole model, `mdp.initial` included, is free of sampling error."""
        return self.exact_steps and self.exact_start

    def __repr__(self) -> str:
        steps = "exact" if self.exact_steps else f"sampled {self.samples:,} times"
        start = "exact" if self.exact_start else f"sampled {self.start_samples:,} times"
        return f"Explored({self.mdp}, steps {steps}, start {start})"

    def index(self, state: Any) -> Array:
        """The model's number for a state of the environment. It works under `jit` and `vmap`.

        Args:
            state: one state, or many with the same leading `...` axes on every leaf.

        Returns:
            `[...]` integers. An unknown state gives −1, as does one that only ends episodes.

        Raises:
            ValueError: if this has not the structure and the shapes of a state.
        """
        layout = self._encoding.state
        try:
            given = layout.tree.flatten_up_to(state)
        except (TypeError, ValueError) as error:
            raise ValueError(f"state must be like {layout.tree}: {error}") from None
        leaves, batches, fits = [], set(), []
        for name, x, like in zip(layout.names, given, layout.leaves, strict=True):
            if not isinstance(x, Array):
                x = jnp.asarray(x) if isinstance(x, list | tuple) else np.asarray(x)
            batch = x.shape[: max(x.ndim - like.ndim, 0)]
            batches.add(batch)
            if x.shape != batch + like.shape or len(batches) > 1:
                raise ValueError(
                    f"{name} must have shape {like.shape}, after leading axes that all fields "
                    f"share; got {x.shape}"
                )
            with np.errstate(invalid="ignore", over="ignore"):
                leaves.append(x if is_key(like) else x.astype(like.dtype))
            if x.dtype != like.dtype and not jnp.issubdtype(like.dtype, jnp.inexact):
                # 2.5 is not the state 2, and 257 is not the 8-bit state 1.
                same = (leaves[-1].astype(x.dtype) == x) & ((leaves[-1] < 0) == (x < 0))
                fits.append(same.all(tuple(range(len(batch), x.ndim))))
        return _index(self._encoding, batch, self._table, leaves, fits)

    def standard_error(self, alpha: ArrayLike = 0.0, *, policy: ArrayLike | None = None) -> Array:
        """The standard error that sampling leaves in the start value, `mdp.initial` · V.

        It is the first-order effect of the variance that the draws showed, so it knows nothing of
        outcomes that were never drawn. It solves the model, and does not work under `jit`.

        Args:
            alpha: `[...]`, the temperature.
            policy: as `evaluate` takes it. By default V is the optimal value.

        Returns:
            `[...]`, over the batch of the model, `alpha` and `policy`. It is 0 if `exact`.
        """
        mdp, tally = self.mdp, jax.tree.map(np.asarray, self._tally)
        if policy is None:
            solution = solve(mdp, alpha)
            value, policy = _finite(solution.value), solution.policy
        else:
            value = _finite(evaluate(mdp, policy, alpha).value)
        start = value if mdp.horizon is None else value[..., 0, :]
        initial = np.asarray(mdp.initial, float)
        spread = (initial * (start - (initial * start).sum(-1, keepdims=True)) ** 2).sum(-1)
        variance = 0 * spread if self.exact_start else spread / (self.start_samples - 1)
        if not self.exact_steps:
            visits = np.asarray(occupancy(mdp, policy), float)
            if mdp.horizon is None:
                visits, later = visits[..., None, :, :], value[..., None, :]
            else:
                final = np.broadcast_to(_finite(mdp.final_value), start.shape)[..., None, :]
                later = np.concatenate([value[..., 1:, :], final], -2)
            later = np.asarray(mdp.discount, float)[..., None, None] * later
            variance = variance + _variance_of_steps(tally, visits, later) / (self.samples - 1)
        return jnp.asarray(np.sqrt(variance), mdp.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _index(encoding: Encoding, batch: tuple, table: Table, leaves: list, fits: list) -> Array:
    def words(leaves: list[Array]) -> Array:
        return encoding.identity.pack(encoding.identity_of(encoding.state.tree.unflatten(leaves)))

    for _ in batch:
        words = jax.vmap(words)
    number = table.find(words(leaves).reshape(-1, table.width)).reshape(batch)
    return jnp.where(jnp.array(fits, bool).all(0), number, ABSENT)


def _finite(x: Any) -> np.ndarray:
    """Zero for what is infinite, which a policy of finite value never meets."""
    return np.nan_to_num(np.asarray(x, float), posinf=0, neginf=0)


def _variance_of_steps(tally: Tally, visits: np.ndarray, later: np.ndarray) -> np.ndarray:
    """The variance of the start value, were each pair drawn once.

    A draw counts by its reward and by `later[..., T, S]`, its successor's discounted value, at
    each of the `visits[..., T, S, A]` to its pair.
    """
    state, action = np.divmod(tally.pair, visits.shape[-1])
    weight, effect = visits.sum(-3)[..., state, action], np.zeros(())
    for time in range(visits.shape[-3]):
        ahead = np.where(tally.successor == ABSENT, 0, later[..., time, :][..., tally.successor])
        effect = effect + visits[..., time, :, :][..., state, action] * ahead
    effect = effect + weight * _finite(tally.reward)
    leads = np.diff(tally.pair, prepend=-1) != 0
    mean = np.add.reduceat(tally.share * effect, np.flatnonzero(leads), -1)
    between = (effect - mean[..., np.cumsum(leads) - 1]) ** 2
    return (tally.share * (between + weight**2 * _finite(tally.variance))).sum(-1)
