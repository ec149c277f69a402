"""Pooled transitions keep a row once, however many states and actions have it."""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.kernels import materialised, scatter_add, take
from softdp._backend.profile import profile
from softdp._core.arrays import AnyArray, Shape, as_array, namespace
from softdp._core.checks import rows_with
from softdp._core.memory import require_memory
from softdp._core.records import record
from softdp._transitions.base import Entries, Format
from softdp._transitions.rows import Fault, Rows
from softdp._transitions.sparse import Sparse


@record
class Pooled(Format):
    """Each pair names its row in a pool. `from_events` builds this.

    Users never see it: `scaled` and `tabulated` write it out as a `Sparse` table.
    """

    index: AnyArray  # [..., S, A]
    pool: Sparse  # [..., R, 1, K]

    def batch_shape(self, states: int, actions: int) -> Shape:
        return self.index.shape[:-2]

    def floats(self) -> list[AnyArray]:
        return self.pool.floats()

    def _by_pair(self, x: AnyArray) -> AnyArray:
        """From `[..., R, 1, *rest]` to `[..., S, A, *rest]`."""
        lanes = np.indices(self.index.shape, sparse=True)[:-2]
        return namespace(x, self.index).asarray(x)[*lanes, self.index, 0]

    def normalised(self, states: int, actions: int, dtype: np.dtype) -> tuple[Format, Rows]:
        pool, rows = self.pool.normalised(states, 1, dtype)
        assert isinstance(pool, Sparse)
        table = Pooled(as_array("transitions", self.index), pool)
        mass = table._by_pair(rows.mass)
        broken = functools.reduce(operator.or_, (rows_with(fault.bad) for fault in rows.faults))
        problem = "has a negative or non-finite entry, or a successor that is not a state"
        fault = Fault("transitions", table._by_pair(broken)[..., None], mass[..., None], problem)
        return table, rows._replace(mass=mass, faults=[fault])

    def scaled(self, factor: AnyArray | None) -> Sparse:
        return self.tabulated().scaled(factor)

    def tabulated(self) -> Sparse:
        shape = (*self.index.shape, self.pool.probs.shape[-1])
        require_memory(
            math.prod(shape) * sum(x.dtype.itemsize for x in jax.tree.leaves(self.pool)),
            f"writing out the transitions as a Sparse table of shape {shape}",
            "Take fewer models at a time.",
        )
        return jax.tree.map(self._by_pair, self.pool)

    def _rows(self, index: Array) -> Sparse:
        """The one-action table with these `[S]` rows of the pool."""
        return jax.tree.map(lambda x: take(x, index), self.pool)

    def expected_next_value(self, value: Array) -> Array:
        sums = self.pool.expected_next_value(value)[:, 0]
        # XLA fuses these sums into the gather, even past a barrier, and so repeats them for every
        # pair. It stops at a scatter to more than one place, and this one changes nothing.
        sums = scatter_add(sums, np.zeros(2, np.int32), jnp.zeros((2, sums.shape[1]), sums.dtype))
        return take(sums, self.index)

    def expected_change(self, value: Array) -> Array:
        # Pairs that share a row subtract different values, so each action's rows are written out.
        changes = lax.map(lambda own: self._rows(own).expected_change(value)[:, 0], self.index.T)
        return changes.swapaxes(0, 1)

    def inflow(self, flow: Array) -> Array:
        successors, probs, lanes = self.pool.next_states, self.pool.probs[:, 0], flow.shape[-1]
        zeros = jnp.zeros((len(probs), lanes), flow.dtype)
        pooled = scatter_add(zeros, self.index.ravel(), materialised(flow.reshape(-1, lanes)))
        moved = (pooled[:, None] * probs[..., None]).reshape(-1, lanes)
        return scatter_add(jnp.zeros_like(flow[:, 0]), successors.ravel(), moved)

    def cost(self, lanes: int) -> float:
        return self.pool.cost(lanes) + self.index.size * profile().costs.sparse_entry

    def bandwidth(self) -> Array:
        # The compiler gathers only the few rows that the estimate reads.
        return jax.tree.map(lambda x: take(x[:, 0], self.index), self.pool).bandwidth()

    def sample(self, key: Array, state: Array, action: Array) -> Array:
        return self.pool.sample(key, jnp.asarray(self.index[state, action]), jnp.int32(0))

    @property
    def chosen_rows(self) -> Callable[[Array], Format]:
        def rows_of(action: Array) -> Format:
            states = jnp.arange(len(action), dtype=np.int32)
            index = materialised(take(self.index, (states, action)))
            if len(self.pool.probs) <= len(states):
                return Pooled(index[:, None], self.pool)
            return self._rows(index)

        return rows_of

    @property
    def entries(self) -> Callable[[], Entries]:
        return lambda: self.tabulated().entries()
