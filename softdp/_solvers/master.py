"""The master problem of column generation mixes a few policies, so as to keep to C budgets.

It is a linear program with C + 1 rows, which the simplex method resumes after each new policy. Its
columns are C slacks, one artificial policy that keeps to every budget, and M real policies. The
first phase drives the artificial one out, and the second maximises the value.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import product

PIVOTS_PER_COLUMN = 2  # a limit, in case degenerate pivots cycle
ROUNDINGS = 64  # a gain or a pivot this small may be nothing but rounding


class Master(NamedTuple):
    """The program of one lane. Costs are kept as their excess over the budgets, in scaled units."""

    columns: Array  # [C + 1, C + 1 + M]
    values: Array  # [C + 1 + M]
    ages: Array  # the round in which each column came or was last used; −1 if it is empty
    basis: Array  # [C + 1]

    @staticmethod
    def empty(budgets: int, room: int, dtype: np.dtype) -> "Master":
        columns = np.eye(budgets + 1, budgets + 1 + room, dtype=dtype)
        columns[:budgets, budgets] = -1
        ages = np.where(np.arange(columns.shape[1]) <= budgets, 0, -1).astype(np.int32)
        return Master(
            *map(
                jnp.asarray, (columns, 0 * columns[0], ages, np.arange(budgets + 1, dtype=np.int32))
            )
        )

    @property
    def first(self) -> int:
        """The number of the first real column."""
        return len(self.basis)

    @property
    def feasible(self) -> Array:
        return (self.basis != self.first - 1).all()

    def _inverse(self) -> Array:
        return jnp.linalg.inv(self.columns[:, self.basis])

    def weights(self) -> Array:
        """`[C + 1]`: those of the basis in the mixture, and 0 for the ones that are no policy."""
        weights = jnp.where(self.basis >= self.first, jnp.maximum(self._inverse()[:, -1], 0), 0)
        return weights / weights.sum()

    def _objective(self) -> Array:
        index = np.arange(len(self.values))
        centre = self.values[self.basis.max()]  # so that nearly equal values keep their differences
        second = jnp.where(index >= self.first, self.values - centre, 0)
        return jnp.where(self.feasible, second, np.where(index == self.first - 1, -1, 0))

    def duals(self) -> Array:
        """`[C + 1]`: the prices of the scaled budgets, and one for the weights' sum."""
        return product(self._objective()[self.basis], self._inverse())

    def gains(self) -> Array:
        """What each column would add to the objective, for each unit of its weight."""
        gains = self._objective() - product(self.duals(), self.columns)
        index = np.arange(len(gains))
        return (
            jnp.where((self.ages >= 0) & (index != self.first - 1), gains, 0).at[self.basis].set(0)
        )

    def with_policy(self, excess: Array, value: Array, round_: Array) -> tuple["Master", Array]:
        """The program with one more policy in place of the longest unused, and its column."""
        ages = self.ages.at[self.basis].set(round_)
        place = self.first + ages[self.first :].argmin().astype(np.int32)
        columns = self.columns.at[:, place].set(jnp.append(excess, 1))
        return Master(
            columns, self.values.at[place].set(value), ages.at[place].set(round_), self.basis
        ), place

    def optimised(self) -> "Master":
        """The program at its best basis."""
        tiny = ROUNDINGS * jnp.finfo(self.values.dtype).eps

        def gains(master: Master) -> Array:
            return master.gains() - tiny * jnp.abs(master._objective()[master.basis]).max()

        def pivot(state: tuple[Master, Array, Array]) -> tuple[Master, Array, Array]:
            master, gained, count = state
            inverse, entering = master._inverse(), gained.argmax().astype(np.int32)
            rates = product(inverse, master.columns[:, entering])
            usable = rates > tiny * jnp.abs(rates).max()
            room = jnp.where(usable, jnp.maximum(inverse[:, -1], 0) / rates, jnp.inf)
            master = master._replace(basis=master.basis.at[room.argmin()].set(entering))
            return master, gains(master), count + 1

        def improves(state: tuple[Master, Array, Array]) -> Array:
            return (state[1].max() > 0) & (state[2] < PIVOTS_PER_COLUMN * len(self.values))

        return lax.while_loop(improves, pivot, (self, gains(self), jnp.int32(0)))[0]
