"""Under entropic risk θ, a row is worth −log(Σ P exp(−θV))/θ, and its derivative is a tilted row.

Each row is shifted by its own worst value (its best, if θ < 0), so that nothing underflows. The
functions here take a `Sparse` table of one model, and `[S, L]` values.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import largest, materialised, take, total
from softdp._transitions.base import Kernel
from softdp._transitions.sparse import Sparse

# Below these sizes, a quotient that cancels is replaced by so many terms of its series.
SMALL_EXPONENT, EXPONENT_TERMS = 1 / 4, 12
SMALL_LOSS, LOSS_TERMS = 1 / 64, 10
# A row's result spans twice as much as centred values do, and has these roundings of its own.
SPAN_FACTOR, OWN_ROUNDINGS = 4, 64


class Rows(NamedTuple):
    """`[S, A, K, L]` numbers for each entry."""

    probs: Array
    extreme: Array  # [S, A, 1, L]
    distance: Array  # of the value from the extreme
    factor: Array  # exp(−θ · distance), at most 1

    @staticmethod
    def of(probs: Array, reached: Array, risk: Array) -> "Rows":
        sign = jnp.where(risk > 0, -1, 1).astype(reached.dtype)
        extreme = sign * largest(jnp.where(probs > 0, sign * reached, -jnp.inf), 2, keepdims=True)
        extreme = lax.stop_gradient(materialised(jnp.where(jnp.isinf(extreme), 0, extreme)))
        distance = jnp.where(probs > 0, reached - extreme, 0)
        return Rows(probs, extreme, distance, jnp.exp(-risk * distance))

    def tilted(self) -> Array:
        """The probabilities whose plain expectation is the derivative."""
        weights = materialised(self.probs * self.factor)
        mass = total(weights, 2, keepdims=True)
        return weights / jnp.where(mass > 0, mass, 1)


def _rows(table: Kernel, value: Array, risk: Array, anchor: Array | None) -> Rows:
    assert isinstance(table, Sparse)
    probs = jnp.asarray(table.probs)[..., None]
    if anchor is not None:
        probs = Rows.of(probs, take(anchor, table.next_states), risk).tilted()
    return Rows.of(probs, take(value, table.next_states), risk)


def certainty_equivalent(
    table: Kernel, value: Array, risk: Array, anchor: Array | None = None, base: Array | None = None
) -> Array:
    """`[S, A, L]`: what each row is worth, less its state's `base`, if there is one.

    With an `anchor`, it is the worth of `anchor + value` less that of `anchor`.
    """
    rows, divisor = _rows(table, value, risk, anchor), jnp.where(risk == 0, 1, -risk)
    exponent = -risk * rows.distance
    small = exponent > -SMALL_EXPONENT
    series = _series([1 / math.factorial(n + 1) for n in range(EXPONENT_TERMS)], exponent * small)
    terms = jnp.where(small, rows.distance * series, (rows.factor - 1) * (1 / divisor))
    mean = total(rows.probs * terms, 2)  # (Σ P exp(−θ · distance) − 1)/−θ
    loss = -risk * mean
    small = loss > -SMALL_LOSS
    mass = jnp.where(
        small, 1 / 2, jnp.where(loss < -1 / 2, total(rows.probs * rows.factor, 2), 1 + loss)
    )
    series = _series([(-1) ** n / (n + 1) for n in range(LOSS_TERMS)], loss * small)
    extreme = rows.extreme[:, :, 0] if base is None else rows.extreme[:, :, 0] - base[:, None]
    return extreme + mean * jnp.where(small, series, jnp.log(mass) / (mass - 1))


def tilted_probs(table: Kernel, value: Array, risk: Array, anchor: Array | None = None) -> Array:
    """`[S, A, K, L]`: the derivative of `certainty_equivalent` in the value of each successor."""
    return _rows(table, value, risk, anchor).tilted()


def as_choices(table: Kernel) -> Sparse:
    """A table in which each entry is an action, so that each lane can weigh them its own way."""
    assert isinstance(table, Sparse)
    successors = table.next_states.reshape(len(table.probs), -1, 1)
    return Sparse(successors, (table.probs > 0).astype(table.probs.dtype).reshape(successors.shape))


def _series(coefficients: list[float], x: Array) -> Array:
    result = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        result = result * x + np.asarray(coefficient, x.dtype)
    return result
