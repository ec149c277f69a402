"""The leak is the share of the future that one step loses. Every bound rests on its range."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from softdp._core.precision import precision


class Leaks(NamedTuple):
    """The range of the leak, 1 − γ(1 − exit_prob), over a lane's allowed actions."""

    least: Array
    most: Array
    uniform: Array  # adding a constant to V then only adds a constant to TV − V

    @staticmethod
    def between(least: Array, most: Array) -> "Leaks":
        uniform = (most - least <= precision(least.dtype).aim * least) & (least > 0)
        return lax.stop_gradient(Leaks(least, most, uniform))


def leak_range(one_minus_discount: Array, exit_prob: Array | None, rewards: Array) -> Leaks:
    """The `Leaks` of a batch, whose axes lead."""
    if exit_prob is None:
        return Leaks.between(one_minus_discount, one_minus_discount)
    least = jnp.where(rewards > -jnp.inf, exit_prob, 1).min((-2, -1))
    most = jnp.where(rewards > -jnp.inf, exit_prob, 0).max((-2, -1))
    return Leaks.between(
        *(one_minus_discount + (1 - one_minus_discount) * x for x in (least, most))
    )
