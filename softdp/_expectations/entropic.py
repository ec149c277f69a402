"""Under entropic risk θ, a row is worth −log(Σ P exp(−θV))/θ, and its derivative is a tilted row.

In general each row is shifted by its own worst value (its best, if θ < 0), so that nothing
overflows. That takes an exponential for each entry. While θV is moderate, a dense table needs no
shift, and so takes one exponential for each state and a matrix product. The kernel is always a
`Dense` or a `Sparse` table.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import largest, materialised, take, total
from softdp._core.derivatives import unknown_slope
from softdp._core.loops import anywhere
from softdp._core.precision import precision
from softdp._core.records import record
from softdp._expectations.mean import Expectation
from softdp._transitions.base import Choice, Kernel
from softdp._transitions.dense import Dense, Jumps
from softdp._transitions.sparse import Sparse

# Below these sizes, a quotient that cancels is replaced by so many terms of its series.
SMALL_EXPONENT, EXPONENT_TERMS = 1 / 4, 12
SMALL_LOSS, LOSS_TERMS = 1 / 64, 10
NEARLY_NEUTRAL = 1 / 2  # while θ times a row's worth is below this, its logarithm would cancel
# A row's result spans twice as much as centred values do, and has these roundings of its own.
SPAN_FACTOR, OWN_ROUNDINGS = 4, 64
# These are shares of the largest float's exponent. Below the first, second derivatives are finite.
# Above the second, the derivative in a probability of 0 overflows.
MODERATE, STEEPEST = 1 / 4, 3 / 4


class Rows(NamedTuple):
    """Rows of `[S, A, K, L]` entries, each of which may add a `shift` to its successor's value.

    The shifts of a row are worth 0 together, and `tilted` is `probs · exp(−θ · shift)`. Where that
    underflows, the shift still lets the entry count if its successor's value makes up for it.
    """

    probs: Array
    shift: Array | None = None
    tilted: Array | None = None

    def weights(
        self, reached: Array, risk: Array, extreme: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """Each row's extreme outcome, the distances from it, and the tilted weights.

        The weights are not normalised, and are divided by the roundoff, so that one only
        underflows if it is negligible beside that of the extreme outcome.
        """
        outcomes = reached if self.shift is None else reached + self.shift
        if extreme is None:
            extreme = self._extreme(outcomes, jnp.where(risk > 0, -1, 1).astype(risk.dtype))
        distance = outcomes - extreme
        # Only an entry of probability 0 can lie beyond the extreme.
        steep = -risk * distance > STEEPEST * math.log(_largest_float(risk))
        root = jnp.exp(-risk * jnp.where(steep, 0, distance) / 2)
        probs = self.probs / precision(risk.dtype).roundoff
        return extreme, distance, unknown_slope((probs * root) * root, steep, probs)

    def _extreme(self, x: Array, sign: Array | int) -> Array:
        most = largest(jnp.where(self.probs > 0, sign * lax.stop_gradient(x), -jnp.inf), 2, True)
        return materialised(jnp.where(most > -jnp.inf, sign * most, 0))

    def worth(self, reached: Array, risk: Array) -> Array:
        """`[S, A, L]`, with an error in proportion to the outcomes that carry weight."""
        low, high = self._extreme(reached, -1), self._extreme(reached, 1)
        common = jnp.clip(0, low, high)  # taking it off makes no outcome larger
        known = jnp.where(risk > 0, low, high) - common if self.shift is None else None
        reached, roundoff = reached - common, precision(risk.dtype).roundoff
        extreme, _, weights = self.weights(reached, risk, known)
        weights, tilted = materialised(weights), self.probs if self.tilted is None else self.tilted
        mass = total(weights, 2, keepdims=True)
        log_mass = jnp.log(jnp.where(mass > 0, mass * roundoff, 1))
        neutral = jnp.abs(log_mass - risk * extreme) < NEARLY_NEUTRAL
        unshifted = weights * (jnp.exp(-risk * jnp.where(neutral, extreme, 0)) * roundoff)
        mean = total(_utility(tilted, jnp.where(neutral, reached, 0), unshifted, risk), 2, True)
        mean = jnp.where(neutral, mean, 0)
        near = _equivalent(mean, 1 - risk * mean, risk)
        far = extreme - log_mass / jnp.where(neutral, 1, risk)
        return (common + jnp.where(neutral, near, far))[:, :, 0]

    def attaining(self, reached: Array, risk: Array) -> Array:
        """The probabilities whose plain expectation is the derivative of `worth`."""
        weights = materialised(self.weights(reached, risk)[2])
        return weights / _divisor(total(weights, 2, keepdims=True))

    def absorbing(self, reached: Array, risk: Array) -> "Rows":
        """The rows whose shifts also hold these values, less their `worth`."""
        distance = self.weights(reached, risk)[1]
        shift = distance - Rows(self.probs).worth(distance, risk)[:, :, None]
        return Rows(self.probs, shift, self.attaining(reached, risk))


@record
class Entropic(Expectation):
    """Entropic risk. Outside a block, only `risk` and `rewards` are set."""

    is_linear: ClassVar[bool] = False

    risk: Array
    rewards: Array | None = None  # [S, A, K], of each entry of the table
    shift: Array | None = None  # [S, A, K]; see `Rows`
    tilted: Array | None = None
    anchor: Array | None = None  # [S]; a dense table keeps this in place of the last two

    @property
    def parameter(self) -> Array:
        return self.risk

    def prepared(self, kernel: Kernel, discount: Array) -> tuple[Array | None, Expectation]:
        if self.rewards is None:
            return None, self
        # A reward r counts as much as a next value of r/γ does.
        discount += jnp.where(discount > 0, 0, jnp.finfo(discount.dtype).tiny ** 0.5)
        rows, risk = self._rows(kernel), _finite(self.risk / discount)
        _, shift, tilted = rows.absorbing(self.rewards, risk)
        assert shift is not None
        rest = Entropic(self.risk, shift=_finite(shift / discount), tilted=tilted)
        return rows.worth(self.rewards, risk), rest

    def _rows(self, table: Kernel) -> Rows:
        assert isinstance(table, Dense | Sparse)
        rows = Rows(jnp.asarray(table.probs)[..., None], self.shift, self.tilted)
        return rows if self.anchor is None else rows.absorbing(self.anchor[None, None], self.risk)

    def _by_size(
        self,
        table: Kernel,
        value: Array,
        shifted: Callable[[], Array],
        unshifted: Callable[[Array], Array],
    ) -> Array:
        """`unshifted` of the anchor's `[S, L]` factors where that is safe, or else `shifted()`."""
        if not isinstance(table, Dense) or self.shift is not None:
            return shifted()
        anchor = jnp.zeros_like(value) if self.anchor is None else self.anchor - self.anchor.mean(0)
        exponent = lax.stop_gradient(jnp.abs(self.risk) * (jnp.abs(value) + jnp.abs(anchor)))
        large = anywhere(~(exponent < MODERATE * math.log(_largest_float(value))))
        return lax.cond(large, shifted, lambda: unshifted(jnp.exp(-self.risk * anchor)))

    def next_value(self, kernel: Kernel, value: Array) -> Array:
        def unshifted(tilt: Array) -> Array:
            factor = tilt * jnp.exp(-self.risk * value)
            columns = jnp.concatenate([_utility(tilt, value, factor, self.risk), factor, tilt], 1)
            mean, mass, norm = jnp.split(kernel.expected_next_value(columns), 3, 2)
            return _equivalent(mean / _divisor(norm), mass / _divisor(norm), self.risk)

        def shifted() -> Array:
            return self._rows(kernel).worth(_reached(kernel, value), self.risk)

        return materialised(self._by_size(kernel, value, shifted, unshifted))

    def around(self, kernel: Kernel, anchor: Array) -> tuple[Array, Expectation]:
        rows, changes = self._rows(kernel), _reached(kernel, anchor) - anchor[:, None, None]
        if isinstance(kernel, Dense) and self.shift is None:
            rest = Entropic(self.risk, anchor=anchor)
        else:
            rest = Entropic(self.risk, None, *rows.absorbing(changes, self.risk)[1:])
        return rows.worth(changes, self.risk), rest

    def neutral_around(self, kernel: Kernel, zeros: Array) -> Expectation:
        zero, (probs, shift, tilted) = zeros[0], self._rows(kernel)
        if shift is not None and tilted is not None:
            return Entropic(self.risk + zero, shift=shift + zero, tilted=tilted + zero)
        if isinstance(kernel, Dense):
            return Entropic(self.risk + zero, anchor=zeros)
        return Entropic(self.risk + zero, shift=probs * zero, tilted=probs + zero)

    def scaled(self, factor: Array) -> Expectation:
        shift = None if self.shift is None else _finite(self.shift * factor)
        return Entropic(self.risk / factor, shift=shift, tilted=self.tilted)

    def attaining_probs(self, kernel: Kernel, value: Array) -> Array:
        return self._rows(kernel).attaining(_reached(kernel, value), self.risk)

    def chain(self, kernel: Kernel, value: Array, choice: Choice) -> tuple[Kernel, Choice]:
        if isinstance(kernel, Dense):
            weights = choice.weights()

            def unshifted(tilt: Array) -> Array:
                factor = tilt * jnp.exp(-self.risk * value)
                shares = materialised(weights / _divisor(kernel.expected_next_value(factor)))
                return total(shares[:, :, None] * kernel.probs[..., None], 1) * factor

            def shifted() -> Array:
                return total(weights[:, :, None] * self.attaining_probs(kernel, value), 1)

            matrices = self._by_size(kernel, value, shifted, unshifted)
            return Jumps(len(value)), Choice.of(matrices)._replace(deterministic=jnp.array(False))
        assert isinstance(kernel, Sparse)
        probs = self.attaining_probs(kernel, value)
        if choice.lanes == 1:
            return dataclasses.replace(kernel, probs=probs[..., 0]), choice
        # Each entry becomes an action, so that each lane can weigh them its own way.
        successors = kernel.next_states.reshape(len(probs), -1, 1)
        possible = (kernel.probs > 0).astype(probs.dtype).reshape(successors.shape)
        weights = (choice.weights()[:, :, None] * probs).reshape(len(probs), -1, choice.lanes)
        return Sparse(successors, possible), Choice.of(weights)

    def without_lost(self, value: Array, lost: Array) -> Array:
        """An agent that seeks risk gives no weight to an outcome of −inf, if there is another."""
        return jnp.where(lost, _finite(jnp.where(self.risk < 0, -jnp.inf, 0 * self.risk)), value)

    def loses(self, kernel: Kernel, lost: Array) -> Array:
        saved = (self.risk < 0) & (kernel.expected_next_value(1 - lost) > 0)
        return super().loses(kernel, lost) & ~saved


def _reached(table: Kernel, value: Array) -> Array:
    """The value of each entry's successor."""
    return take(value, table.next_states) if isinstance(table, Sparse) else value[None, None]


def _utility(probs: Array, value: Array, weights: Array, risk: Array) -> Array:
    """(weights − probs)/−θ for weights = probs · exp(−θ · value). At θ = 0 it is probs · value."""
    small, divisor = jnp.abs(risk * value) < SMALL_EXPONENT, jnp.where(risk == 0, 1, -risk)
    value = jnp.where(small, value, 0)
    series = _series([1 / math.factorial(n + 1) for n in range(EXPONENT_TERMS)], -risk * value)
    return jnp.where(small, probs * (value * series), (weights - probs) * (1 / divisor))


def _equivalent(mean: Array, mass: Array, risk: Array) -> Array:
    """The value whose utility is `mean`. `mass` is the mean factor, whose digits that may lack."""
    loss = -risk * mean
    small = jnp.abs(loss) < SMALL_LOSS
    mass = jnp.where(small, 1 / 2, jnp.where(loss < -1 / 2, mass, 1 + loss))
    series = _series([(-1) ** n / (n + 1) for n in range(LOSS_TERMS)], loss * small)
    return mean * jnp.where(small, series, jnp.log(mass) / (mass - 1))


def _largest_float(like: Array) -> float:
    return float(jnp.finfo(like.dtype).max)


def _finite(x: Array) -> Array:
    """`x`, within a range in which a few such numbers can be added."""
    most = _largest_float(x) / (2 * SPAN_FACTOR)
    return jnp.clip(x, -most, most)


def _divisor(mass: Array) -> Array:
    """A row's sum, or 1 for the empty row of a forbidden action."""
    return jnp.where(mass > 0, mass, 1)


def _series(coefficients: list[float], x: Array) -> Array:
    result = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        result = result * x + np.asarray(coefficient, x.dtype)
    return result
