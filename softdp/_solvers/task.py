"""What the solvers are given, and what they give back."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from softdp._arrays import Array
from softdp._batch import broadcast_map
from softdp._formats.base import Kernel
from softdp._parts import Parts


class Plan(NamedTuple):
    """What is fixed when a solve is compiled."""

    method: str
    undiscounted: bool  # some lane may have γ = 1
    models: int = 1  # different kernels in the batch


class Task(NamedTuple):
    """Everything about a lane but its kernel. The shapes leave out the batch or lane axes."""

    rewards: Array  # [S, A]
    complement: Array
    exit_prob: Array | None  # [S, A]
    terminal: Array | None  # [S]
    log_weights: Array | None  # [S, A]
    roundings: Array
    valid: Array
    alpha: Array
    tol: Array | None = None
    max_iter: Array | None = None
    init: Array | None = None  # [S]; with a horizon, the final value
    reward_error: Array | None = None  # how far `rewards` may be off, beyond one rounding

    @staticmethod
    def of(parts: Parts, alpha: Array, **options: Any) -> "Task":
        """The task of solving a model. All arguments have the same number of batch axes."""
        # The value comes from the exact complement, the derivative from the discount.
        moved = parts.discount - lax.stop_gradient(parts.discount)
        complement = lax.stop_gradient(parts.complement) - moved
        valid = parts.valid & options.pop("valid", True)
        return Task(
            parts.rewards, complement, parts.exit_prob, parts.terminal, parts.log_weights,
            parts.roundings, valid, alpha, **options,
        )  # fmt: skip

    def leak(self) -> Array:
        """1 − γ(1 − exit_prob), with batch axes leading and two more for state and action."""
        return leak_of(self.complement[..., None, None], self.exit_prob)


class Equations(NamedTuple):
    """The matrix I − γP_π of a lane, apart from its kernel."""

    policy: Array  # [S, A]
    leak: Array  # [S, A] or [1, 1]
    tol: Array | None


class Result(NamedTuple):
    value: Array  # [S]
    gap: Array  # [S, A]: Q − V
    error_bound: Array
    iterations: Array
    status: Array


def leak_of(complement: Array, exit_prob: Array | None) -> Array:
    """The share of the future that one step loses, to discounting and to the episode's end."""
    return complement if exit_prob is None else complement + (1 - complement) * exit_prob


def expected(kernel: Kernel, value: Array) -> Array:
    """`[..., S]` to `[..., S, A]` over a broadcast batch; both have the same batch rank."""
    rank = value.ndim - 1
    return broadcast_map(lambda k, v: k.expected(v[:, None])[..., 0], rank, kernel, value)


def future(kernel: Kernel, task: Task, value: Array) -> Array:
    """γ Σ P(s'|s, a) V(s'), over a batch. A common offset in V costs no accuracy."""
    level = lax.stop_gradient(jnp.mean(value, -1, keepdims=True))
    ahead = expected(kernel, value - level) + level[..., None]
    return ahead - task.leak() * ahead
