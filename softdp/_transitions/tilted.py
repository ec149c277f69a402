"""Under entropic risk θ, a row is worth −log(Σ P exp(−θV))/θ, and its derivative is a tilted row.

In general each row is shifted by its own worst value (its best, if θ < 0), so that nothing
underflows. That takes an exponential for each entry. While θV is moderate, a dense table needs no
shift, and so takes one exponential for each state and a matrix product. The functions here take a
`Dense` or `Sparse` table of one model, and `[S, L]` values.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import largest, materialised, take, total
from softdp._core.loops import anywhere
from softdp._transitions.base import Choice, Kernel
from softdp._transitions.dense import Dense, Jumps
from softdp._transitions.sparse import Sparse

# Below these sizes, a quotient that cancels is replaced by so many terms of its series.
SMALL_EXPONENT, EXPONENT_TERMS = 1 / 4, 12
SMALL_LOSS, LOSS_TERMS = 1 / 64, 10
# A row's result spans twice as much as centred values do, and has these roundings of its own.
SPAN_FACTOR, OWN_ROUNDINGS = 4, 64
MODERATE = 1 / 4  # of the largest float's exponent, so that second derivatives are finite too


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
        return weights / _divisor(total(weights, 2, keepdims=True))


def _rows(table: Kernel, value: Array, risk: Array, anchor: Array | None) -> Rows:
    assert isinstance(table, Dense | Sparse)

    def reached(x: Array) -> Array:
        return x[None, None] if isinstance(table, Dense) else take(x, table.next_states)

    probs = jnp.asarray(table.probs)[..., None]
    if anchor is not None:
        probs = Rows.of(probs, reached(anchor), risk).tilted()
    return Rows.of(probs, reached(value), risk)


def _by_size(
    table: Kernel,
    value: Array,
    risk: Array,
    anchor: Array | None,
    shifted: Callable[[Rows], Array],
    unshifted: Callable[[Array], Array],
) -> Array:
    """`unshifted` of the anchor's `[S, L]` factors where that is safe, or `shifted` of the rows."""
    if not isinstance(table, Dense):
        return shifted(_rows(table, value, risk, anchor))
    centred = jnp.zeros_like(value) if anchor is None else anchor - anchor.mean(0)
    exponent = lax.stop_gradient(jnp.abs(risk) * (jnp.abs(value) + jnp.abs(centred)))
    return lax.cond(
        anywhere(~(exponent < MODERATE * math.log(jnp.finfo(value.dtype).max))),
        lambda: shifted(_rows(table, value, risk, anchor)),
        lambda: unshifted(jnp.exp(-risk * centred)),
    )


def certainty_equivalent(
    table: Kernel, value: Array, risk: Array, anchor: Array | None = None
) -> Array:
    """`[S, A, L]`: what each row is worth.

    With an `anchor`, it is the worth of `anchor + value` less that of `anchor`.
    """

    def unshifted(tilt: Array) -> Array:
        factor = jnp.exp(-risk * value)
        columns = jnp.concatenate([tilt * _utility(value, factor, risk), tilt * factor, tilt], 1)
        mean, mass, norm = jnp.split(table.expected_next_value(columns), 3, 2)
        return _equivalent(mean / _divisor(norm), mass / _divisor(norm), risk)

    def shifted(rows: Rows) -> Array:
        return rows.extreme[:, :, 0] + _from_extreme(rows, risk)

    return _by_size(table, value, risk, anchor, shifted, unshifted)


def certain_change(table: Kernel, value: Array, risk: Array) -> Array:
    """The same less the state's own value, rounded only in proportion to the values next to it."""
    rows = _rows(table, value, risk, None)
    return (rows.extreme[:, :, 0] - value[:, None]) + _from_extreme(rows, risk)


def tilted_probs(table: Kernel, value: Array, risk: Array, anchor: Array | None = None) -> Array:
    """`[S, A, K, L]`: the derivative of `certainty_equivalent` in the value of each successor."""
    return _rows(table, value, risk, anchor).tilted()


def tilted_chain(
    table: Kernel, value: Array, risk: Array, anchor: Array | None, choice: Choice
) -> tuple[Kernel, Choice]:
    """A kernel and weights for the chain in which each lane's choice follows its tilted rows."""
    if isinstance(table, Dense):
        weights = choice.weights()

        def unshifted(tilt: Array) -> Array:
            factor = tilt * jnp.exp(-risk * value)
            shares = materialised(weights / _divisor(table.expected_next_value(factor)))
            return total(shares[:, :, None] * table.probs[..., None], 1) * factor

        def shifted(rows: Rows) -> Array:
            return total(weights[:, :, None] * rows.tilted(), 1)

        matrices = _by_size(table, value, risk, anchor, shifted, unshifted)
        return Jumps(len(value)), Choice.of(matrices)._replace(deterministic=jnp.array(False))
    assert isinstance(table, Sparse)
    probs = tilted_probs(table, value, risk, anchor)
    if choice.lanes == 1:
        return dataclasses.replace(table, probs=probs[..., 0]), choice
    # Each entry becomes an action, so that each lane can weigh them its own way.
    successors = table.next_states.reshape(len(probs), -1, 1)
    entries = Sparse(successors, (table.probs > 0).astype(probs.dtype).reshape(successors.shape))
    weights = (choice.weights()[:, :, None] * probs).reshape(len(probs), -1, choice.lanes)
    return entries, Choice.of(weights)


def _from_extreme(rows: Rows, risk: Array) -> Array:
    mean = total(rows.probs * _utility(rows.distance, rows.factor, risk), 2)
    return _equivalent(mean, total(rows.probs * rows.factor, 2), risk)


def _utility(value: Array, factor: Array, risk: Array) -> Array:
    """(factor − 1)/−θ for the factor exp(−θ · value), which tends to the value as θ → 0."""
    exponent, divisor = -risk * value, jnp.where(risk == 0, 1, -risk)
    small = jnp.abs(exponent) < SMALL_EXPONENT
    series = _series([1 / math.factorial(n + 1) for n in range(EXPONENT_TERMS)], exponent * small)
    return jnp.where(small, value * series, (factor - 1) * (1 / divisor))


def _equivalent(mean: Array, mass: Array, risk: Array) -> Array:
    """The value whose utility is `mean`. `mass` is the mean factor, whose digits that may lack."""
    loss = -risk * mean
    small = jnp.abs(loss) < SMALL_LOSS
    mass = jnp.where(small, 1 / 2, jnp.where(loss < -1 / 2, mass, 1 + loss))
    series = _series([(-1) ** n / (n + 1) for n in range(LOSS_TERMS)], loss * small)
    return mean * jnp.where(small, series, jnp.log(mass) / (mass - 1))


def _divisor(mass: Array) -> Array:
    """A row's sum, or 1 for the empty row of a forbidden action."""
    return jnp.where(mass > 0, mass, 1)


def _series(coefficients: list[float], x: Array) -> Array:
    result = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        result = result * x + np.asarray(coefficient, x.dtype)
    return result
