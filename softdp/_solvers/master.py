"""The master problem of column generation mixes a few policies, so as to keep to C budgets.

It is a linear program with C + 1 rows, which the simplex method resumes after each new policy. Its
columns are C slacks and M policies. While some variable is negative, the pivots raise it, and after
that they maximise the value. Entries may be of any sizes, so each number is compared only with the
terms that it was summed from.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import materialised, product

PIVOTS_PER_COLUMN = 2  # a limit, in case degenerate pivots cycle
ROUNDINGS = 4  # a sum within this many roundings of its terms may be nothing but rounding
SCALINGS = 3  # each inverse gives better amounts, by which the rows are scaled for the next
CORRECTIONS = 4  # of a solution by its residual, after which its small entries are accurate too
RANGE_SHARE = 0.6  # of the exponent's range, for a scaled entry; the rest is for its products


class Master(NamedTuple):
    """The program of one lane. A policy's costs are kept as their excess over the budgets."""

    columns: Array  # [C + 1, C + M]; the last row sums the weights
    values: Array  # [C + M]
    ages: Array  # the round in which each column came or was last used; −1 if it is empty
    basis: Array  # [C + 1], in rising order
    amounts: Array  # [C + 1], of the basis; 0 where they are within rounding of it
    duals: Array  # [C + 1]: the prices of the budgets, and one for the weights' sum

    @staticmethod
    def empty(budgets: int, room: int, dtype: np.dtype) -> "Master":
        """A program whose basis is the slacks and the place of the first policy."""
        columns = jnp.eye(budgets + 1, budgets + room, dtype=dtype)
        ages, basis = (
            jnp.full(budgets + room, -1, np.int32),
            jnp.arange(budgets + 1, dtype=np.int32),
        )
        nothing = jnp.zeros(budgets + 1, dtype)
        return Master(columns, 0 * columns[0], ages, basis, nothing, nothing)

    @property
    def first(self) -> int:
        """The number of the first policy's column."""
        return len(self.basis) - 1

    @property
    def feasible(self) -> Array:
        return (self.amounts >= 0).all()

    def weights(self) -> Array:
        """`[C + 1]`: those of the basis in the mixture, and 0 for slacks and underflows."""
        counts = (self.basis >= self.first) & (self.amounts > jnp.finfo(self.amounts.dtype).tiny)
        weights = jnp.where(counts, self.amounts, 0)
        return weights / weights.sum()

    def _objective(self) -> Array:
        centre = self.values[self.basis[self.weights().argmax()]]  # close values stay distinct
        value = jnp.where(np.arange(len(self.values)) >= self.first, self.values - centre, 0)
        # Each shortfall counts in proportion to itself, which needs no common unit.
        shortfalls = jnp.where(self.amounts < 0, -1 / self.amounts, 0)
        return jnp.where(self.feasible, value, jnp.zeros_like(value).at[self.basis].set(shortfalls))

    def gains(self) -> Array:
        """What each column would add to the objective for each unit of it, if that is positive."""
        objective = self._objective()
        gains = objective - product(self.duals, self.columns)
        noise = _noise(jnp.abs(objective) + product(jnp.abs(self.duals), jnp.abs(self.columns)))
        known = (self.ages >= 0) | (np.arange(len(gains)) < self.first)
        return jnp.where(known & (gains >= noise), gains, 0).at[self.basis].set(0)

    def holds(self, excess: Array, value: Array) -> Array:
        """Whether such a policy is in the program already."""
        same = (self.columns[:-1] == excess[:, None]).all(0) & (self.values == value)
        return (same & (self.ages >= 0))[self.first :].any()

    def with_policy(self, excess: Array, value: Array, round_: Array) -> tuple["Master", Array]:
        """The program with one more policy in place of the longest unused, and its column."""
        ages = self.ages.at[self.basis].set(round_ - 1)
        place = self.first + ages[self.first :].argmin().astype(np.int32)
        return self._replace(
            columns=self.columns.at[:, place].set(jnp.append(excess, 1)),
            values=self.values.at[place].set(value),
            ages=ages.at[place].set(round_),
        ), place

    def loosened(self, extra: Array) -> "Master":
        """The program with `[C]` more in the budgets."""
        return self._replace(columns=self.columns.at[:-1].add(-extra[:, None] * self.columns[-1]))

    def _exchanged(self, system: "Basis", entering: Array) -> Array:
        """The basis with this column in place of the variable that it first brings to 0."""
        rates = system.solve(system.shrunk(self.columns[:, entering]))
        stops = jnp.where(self.amounts < 0, rates < 0, rates > 0)
        bases = jnp.where(np.eye(len(rates), dtype=bool), entering, self.basis).sort()
        negative = jnp.zeros(len(self.values), bool).at[self.basis].set(self.amounts < 0)

        def crossings(basis: Array) -> Array:
            amounts = Basis.of(self.columns[:, basis]).amounts()
            return jnp.where(negative[basis], amounts > 0, amounts < 0).sum()

        # All that a huge column dominates reaches 0 at the same ratio, to within rounding. Only
        # the bases themselves show which variable is first, as no other has then passed 0.
        leaving = jnp.lexsort((self.amounts / rates, jax.vmap(crossings)(bases), ~stops))[0]
        return jnp.where(stops.any(), bases[leaving], self.basis)

    def optimised(self) -> "Master":
        """The program at its best basis."""

        def pivot(state: tuple[Master, Array, Array]) -> tuple[Master, Array, Array]:
            _, basis, count = state
            system = Basis.of(self.columns[:, basis])
            master = self._replace(basis=basis, amounts=system.amounts())
            master = master._replace(duals=system.duals(master._objective()[basis]))
            gains = master.gains()
            better = master._exchanged(system, gains.argmax().astype(np.int32))
            return master, jnp.where(gains.max() > 0, better, basis), count + 1

        def unfinished(state: tuple[Master, Array, Array]) -> Array:
            master, basis, count = state
            moved = (count == 0) | (basis != master.basis).any()
            return moved & (count < PIVOTS_PER_COLUMN * len(self.values))

        return lax.while_loop(unfinished, pivot, (self, self.basis, jnp.int32(0)))[0]


def _noise(terms: Array) -> Array:
    return ROUNDINGS * jnp.finfo(terms.dtype).eps * terms


def _refined(matrix: Array, inverse: Array, target: Array) -> Array:
    def corrected(_: Array, x: Array) -> Array:
        return x + product(inverse, target - product(matrix, x))

    return lax.fori_loop(0, CORRECTIONS, corrected, jnp.zeros_like(target))


def _least_share(like: Array) -> float:
    return float(jnp.finfo(like.dtype).tiny) ** RANGE_SHARE


class Basis(NamedTuple):
    """The basic columns, with each row divided by the size of its terms in the mixture.

    Elimination is then accurate in every row (Skeel, 1979). The slacks come first, so their rows
    mix with no other and their prices are exact.
    """

    matrix: Array
    inverse: Array
    scales: Array  # that divide the rows
    peaks: Array  # that then divide the columns

    @staticmethod
    def of(columns: Array) -> "Basis":
        def scaled(_: Array, old: Basis) -> Basis:
            amounts = jnp.abs(old.inverse[:, -1]) / old.scales[-1] / old.peaks
            amounts = jnp.fmax(amounts, _least_share(columns))
            scales = product(sizes, jnp.minimum(amounts, 1))
            scales = jnp.where(sizes.any(1), jnp.maximum(scales, least), 1)
            matrix = columns / scales[:, None]
            peaks = jnp.abs(matrix).max(0)
            matrix = materialised(matrix) / peaks
            return Basis(matrix, jnp.linalg.inv(matrix), scales, peaks)

        sizes, ones = jnp.abs(columns) * columns[-1], jnp.ones_like(columns)  # without the slacks
        least = jnp.finfo(columns.dtype).tiny / jnp.finfo(columns.dtype).eps
        return lax.fori_loop(0, SCALINGS, scaled, Basis(ones, ones, ones[0], ones[0]))

    def shrunk(self, column: Array) -> Array:
        """A positive multiple of the column in scaled rows, found without overflow."""
        overflows, most = jnp.isinf(column / self.scales).any(), 1 / jnp.finfo(column.dtype).tiny
        column = jnp.where(overflows, _least_share(column) * column, column) / self.scales
        column = column.clip(-most, most)
        return column / jnp.abs(column).max()

    def solve(self, column: Array) -> Array:
        """The amounts of the basis that add up to a scaled column, without their noise."""
        x = _refined(self.matrix, self.inverse, column)
        noise = _noise(product(jnp.abs(self.inverse), product(jnp.abs(self.matrix), jnp.abs(x))))
        size = jnp.maximum(jnp.abs(x) / self.peaks, jnp.finfo(x.dtype).tiny)  # to keep its sign
        return jnp.where(jnp.abs(x) > noise, jnp.sign(x) * size, 0)

    def amounts(self) -> Array:
        """Those of the mixture, whose excesses and slacks sum to 0 and whose weights sum to 1."""
        return self.solve(jnp.zeros_like(self.scales).at[-1].set(1) / self.scales)

    def duals(self, objective: Array) -> Array:
        """The prices of the rows at which each basic column is worth its objective."""
        return _refined(self.matrix.T, self.inverse.T, objective / self.peaks) / self.scales
