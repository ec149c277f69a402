"""The Bellman backup of a block of lanes, in the form that loses least to rounding."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp import _soft
from softdp._arrays import Array, first_true, largest, reducible, total
from softdp._formats.base import Kernel, Policy
from softdp._loops import anywhere
from softdp._solvers.task import Task, leak_of


def accuracy(dtype: np.dtype) -> float:
    """The relative error that is aimed for when no tolerance is given."""
    return 1e-10 if dtype == np.float64 else 1e-6


def evenly_leaking(least: Array, most: Array) -> Array:
    """Whether adding a constant to V only adds a constant to TV − V.

    Such a lane can be solved up to a constant, which removes its slowest mode.
    """
    return (most - least <= accuracy(least.dtype) * least) & (least > 0)


class Iterate(NamedTuple):
    """V = offset + rest. Near γ = 1 the offset is huge, and would swallow the differences."""

    offset: Array  # [L]
    rest: Array  # [S, L], centred on 0
    radius: Array  # [L]: max|rest|

    @staticmethod
    def centred(offset: Array, rest: Array, exact: Array | bool = True) -> "Iterate":
        """Move the middle of `rest` into the offset.

        With `exact`, what the offset loses to rounding stays in `rest`.
        """
        rest = reducible(rest)
        low, high = lax.stop_gradient((rest.min(0), rest.max(0)))
        middle = low / 2 + high / 2
        moved = jnp.where(exact, (offset + middle) - offset, middle)
        return Iterate(offset + middle, rest - moved, jnp.maximum(high - moved, moved - low))

    def magnitude(self) -> Array:
        """max|V|."""
        return jnp.abs(self.offset) + self.radius


class Block:
    """L lanes that share a kernel. The lane is the last axis of every array, `also` included."""

    def __init__(self, kernel: Kernel, task: Task, *also: Array | None) -> None:
        self.kernel, self.task = kernel, task
        self.states, self.actions, _ = task.rewards.shape
        self.lanes = max(x.shape[-1] for x in jax.tree.leaves((task, also)))
        self.dtype = task.rewards.dtype
        self.roundoff = float(jnp.finfo(self.dtype).eps) / 2
        self.soft = anywhere(task.alpha > 0)

        least = most = None
        if task.exit_prob is not None:
            least = jnp.where(self.allowed, task.exit_prob, 1).min((0, 1))
            most = jnp.where(self.allowed, task.exit_prob, 0).max((0, 1))
        self.least_leak = self.per_lane(leak_of(task.complement, least))
        self.most_leak = self.per_lane(leak_of(task.complement, most))
        self.even = evenly_leaking(self.least_leak, self.most_leak)

        self.surprise = np.log(self.actions).item()  # bounds the entropy against the weights
        if task.log_weights is not None:
            self.surprise += jnp.abs(task.log_weights).max((0, 1))
        self._soft_roundings = task.alpha * (self.actions + 6 + 12 * self.surprise)

    @property
    def allowed(self) -> Array:
        return self.task.rewards > -jnp.inf

    @property
    def leak(self) -> Array:
        return leak_of(self.task.complement, self.task.exit_prob)

    def step_size(self) -> Array:
        """The most reward and entropy that one step can gain or lose."""
        sizes = reducible(jnp.where(self.allowed, jnp.abs(self.task.rewards), 0))
        return sizes.max((0, 1)) + self.task.alpha * self.surprise

    def per_lane(self, x: Array, dtype: type | None = None) -> Array:
        return jnp.broadcast_to(jnp.asarray(x, dtype or self.dtype), (self.lanes,))

    def zeros(self, *shape: int) -> Array:
        return jnp.zeros((*shape, self.lanes), self.dtype)

    def ahead(self, rest: Array) -> Array:
        """`kernel.expected`, as `[S·A, L]`. In three dimensions XLA copies it between loops."""
        return self.kernel.expected(rest).reshape(-1, self.lanes)

    def advantage(self, at: Iterate, ahead: Array) -> Array:
        """Q − V, where `ahead` is `self.ahead(at.rest)`. γ itself is never rounded."""
        ahead = ahead.reshape(self.states, self.actions, self.lanes)
        return (ahead - at.rest[:, None]) + (self.task.rewards - self.leak * (ahead + at.offset))

    def soft_max(self, advantage: Array) -> Array:
        return _soft.soft_max(advantage, self.task.alpha, self.task.log_weights, 1)

    def with_maximum(self, use: Callable[[Callable[[Array], Array]], Array]) -> Array:
        """`use(soft_max)`, or the same with a plain maximum if every α is 0."""
        return lax.cond(self.soft, lambda: use(self.soft_max), lambda: use(lambda x: largest(x, 1)))

    def residual(self, at: Iterate, ahead: Array) -> Array:
        """TV − V: the soft maximum of the advantages."""
        return self.with_maximum(lambda maximum: maximum(self.advantage(at, ahead)))

    def sharp_residual(self, at: Iterate) -> Array:
        """`residual`, from differences between values, so that their size adds no rounding."""
        drift = self.kernel.drift(at.rest)
        lost = self.leak * (drift + at.rest[:, None] + at.offset)
        return self.soft_max(drift + (self.task.rewards - lost))

    def rounding(self, radius: Array, residual: Array) -> Array:
        """A bound on the error of a computed residual of size `residual`.

        It covers the casts of the model's numbers too. It leaves out errors that are proportional
        to the leak, which add only a few roundings of V to the answer (docs/mathematics.md).
        """
        task = self.task
        scale = (task.roundings + 6) * radius + 10 * residual + self._soft_roundings
        error = self.roundoff * scale + 16 * jnp.finfo(self.dtype).tiny
        return error if task.reward_error is None else error + task.reward_error

    def noise(self, at: Iterate, residual: Array) -> Array:
        """The differences between advantages that rounding alone typically makes."""
        return 4 * self.roundoff * (at.radius + residual + self.most_leak * at.magnitude())

    def greedy(self, at: Iterate, ahead: Array, residual: Array, noise: Array) -> Policy:
        """The policy that attains the backup, weighted by γ(1 − exit_prob)."""
        task = self.task

        def choice() -> tuple[Array, Array]:
            advantage = self.advantage(at, ahead)
            action = first_true(advantage >= (residual - noise)[:, None], 1)
            keep = jnp.broadcast_to(1 - self.leak, advantage.shape)
            if task.exit_prob is None:
                return action, keep[:, 0]
            return action, total(jnp.where(self.one_hot(action), keep, 0), 1)

        def weights() -> Array:
            policy = _soft.greedy(self.advantage(at, ahead), task.alpha, task.log_weights, 1)
            return policy * (1 - self.leak)

        return Policy(self.lanes, ~self.soft, choice, weights)

    def one_hot(self, action: Array) -> Array:
        return action[:, None] == jnp.arange(self.actions, dtype=action.dtype)[:, None]

    def finish(self, value: Array, gap: Array, tie: Array) -> tuple[Array, Array]:
        """Make ties at α = 0 exact, and terminal states 0."""
        tied = (self.task.alpha == 0) & (gap >= -tie)
        gap = jnp.where(tied, gap - lax.stop_gradient(gap), gap)
        gap = jnp.where(gap < jnp.inf, gap, 0)  # NaN or +inf, if the lane overflowed
        if (terminal := self.task.terminal) is None:
            return value, gap
        return jnp.where(terminal, 0, value), jnp.where(terminal[:, None], 0, gap)
