"""The breadth-first search as one compiled loop, for graphs with many levels of few states.

A call from the host for each level would cost ten times what a level costs here.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from softdp._build.environments.dynamics import Dynamics
from softdp._build.environments.table import ABSENT, Table

LANES = 16  # pairs in a batch: a corridor wastes most of them, and a wide graph gains little more
LOG = 2**16  # outcomes between two returns to the host


def descend(
    dynamics: Dynamics, actions: int, table: Table, key: Array, call: Array, first: Array
) -> tuple[Table, tuple[Array, ...], Array]:
    """Try the pairs from `first` on, until they, the table's room or the log's run out.

    Returns:
        The table, the log of (successor, reward, certain), and how many pairs were tried.
    """
    lanes, key = jnp.arange(LANES, dtype=jnp.int32), jax.random.fold_in(key, call)

    def waiting(table: Table, used: Array) -> Array:
        return table.count * actions - first - used

    def unfinished(carry: tuple) -> Array:
        table, _, used = carry
        room = (used <= LOG - LANES) & (table.count <= len(table.rows) - LANES)
        return room & (waiting(table, used) > 0)

    def batch(carry: tuple) -> tuple:
        table, log, used = carry
        active = jnp.minimum(waiting(table, used), LANES)
        pairs = first + used + jnp.minimum(lanes, active - 1)  # `step` only sees real states
        rows = table.rows.at[pairs // actions].get(mode="clip")
        after, reward, done, certain = dynamics.steps(key, used, rows, pairs % actions)
        # Everything that reads the table must be over before it is written, or XLA copies it.
        after, wanted, reward, certain, active = _settled(
            used >= 0, (after, (lanes < active) & ~done, reward, certain, active)
        )
        table, successor = table.insert(after, wanted)
        log = tuple(
            lax.dynamic_update_slice_in_dim(old, new, used, 0)
            for old, new in zip(log, (successor, reward, certain), strict=True)
        )
        return table, log, used + active

    log = jnp.full(LOG, ABSENT, jnp.int32), jnp.zeros(LOG, float), jnp.zeros(LOG, bool)
    return lax.while_loop(unfinished, batch, (table, log, jnp.int32(0)))


def _settled(always: Array, values: tuple) -> tuple:
    """The same values, through a branch that XLA cannot move their computation across."""
    return lax.cond(always, lambda: values, lambda: jax.tree.map(jnp.zeros_like, values))
