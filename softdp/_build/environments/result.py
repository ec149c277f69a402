"""`Explored` is an environment's model, with the way from its states to the model's."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from softdp._api.evaluate import evaluate
from softdp._api.solve import solve
from softdp._build.environments.dynamics import Encoding
from softdp._build.environments.error import bias_of_optimum, variance_of_start, variance_of_steps
from softdp._build.environments.sampler import Tally
from softdp._build.environments.table import ABSENT, Table
from softdp._build.environments.words import is_key
from softdp._core.records import record, static
from softdp._model.mdp import MDP


@record
class Explored:
    """The result of `from_env` and `from_gymnax`: a model, and the states that it stands for.

    It is a pytree, so it can be passed to a function under `jit`.

    Attributes:
        mdp: The model. Its states are those in which the agent acts, its `initial` comes from
            `reset`, and the chance that a step ends the episode is its `exit_prob`.
        states: The environment's state for each of the model's, stacked on a leading axis of
            length S.
        exact_steps: Whether every step was proved to give the same outcome for all keys.
        exact_start: Whether the same was proved of `reset`.
        samples: The number of draws behind each random pair of a state and an action.
        start_samples: The number of draws behind `mdp.initial`.

    Example:
        >>> import jax, numpy as np, softdp
        >>> def step(key, cell, action):
        ...     return cell + 10 * action, jax.random.normal(key), cell == 20
        >>> model = softdp.from_env(lambda key: 0, step, 2, 0.9, key=jax.random.key(0))
        >>> print(model.index(np.array([20, 0, 7])), model.exact_steps, model.exact_start)
        [ 2  0 -1] False True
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
        """Give the model's number for a state of the environment. It works under `jit` and `vmap`.

        Args:
            state: One state, or many with the same leading `...` axes on every leaf.

        Returns:
            `[...]` integers. An unknown state gives −1, and so does one that is reached only when
            an episode ends.

        Raises:
            ValueError: If `state` does not have the structure and the shapes of a state.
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
        """Estimate the root-mean-square error that sampling leaves in the start value.

        The start value is the mean of V over `mdp.initial`. The estimate covers the variance of
        the draws, to first order. For the optimal value it also covers the upward bias that comes
        from picking the actions whose draws were lucky. It finds that by solving eight resampled
        models, and errs on the high side unless the actions tie. No estimate can cover an outcome
        that was never drawn. This does not work under `jit`.

        Args:
            alpha: `[...]`, the temperature.
            policy: A policy as `evaluate` takes it, which was not chosen with this model's draws.
                By default, the error is that of the optimal value.

        Returns:
            `[...]` errors, over the batch of the model, `alpha` and `policy`. They are 0 if the
            model is `exact`.
        """
        mdp, tally, best = self.mdp, jax.tree.map(np.asarray, self._tally), None
        if policy is None:
            best = solve(mdp, alpha)
            value, policy = best.value, best.policy
        else:
            value = evaluate(mdp, policy, alpha).value
        spread = variance_of_start(mdp, value)
        square = 0 * spread if self.exact_start else spread / (self.start_samples - 1)
        if not self.exact_steps:
            square = square + variance_of_steps(mdp, tally, value, policy) / (self.samples - 1)
            if best is not None:
                square = square + bias_of_optimum(mdp, tally, self.samples, alpha, best) ** 2
        return jnp.asarray(np.sqrt(square), mdp.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _index(encoding: Encoding, batch: tuple, table: Table, leaves: list, fits: list) -> Array:
    def words(leaves: list[Array]) -> Array:
        return encoding.identity.pack(encoding.identity_of(encoding.state.tree.unflatten(leaves)))

    for _ in batch:
        words = jax.vmap(words)
    number = table.find(words(leaves).reshape(-1, table.width)).reshape(batch)
    return jnp.where(jnp.array(fits, bool).all(0), number, ABSENT)
