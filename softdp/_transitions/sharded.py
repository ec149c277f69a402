"""Sharded transitions are a table whose rows are dealt out to the devices of a mesh.

Of n devices, device d holds the rows of the states d, d + n, d + 2n and so on, which spreads a run
of long rows evenly. Every device holds all the values and gets every result, so the solvers run
unchanged, and their tests need no communication.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from softdp._backend.batching import batch_of
from softdp._backend.kernels import materialised, product, scatter_add, take, total
from softdp._core.arrays import AnyArray, Shape, as_array
from softdp._core.records import record, static
from softdp._transitions.base import Format
from softdp._transitions.dense import Dense
from softdp._transitions.ragged import Ragged
from softdp._transitions.rows import Fault, Rows
from softdp._transitions.sparse import Sparse, weighted_rows

AXIS = "states"  # the one axis of the mesh that a sharded table lives on
TABLE_AXES = 4  # the device, its states, the actions and the successors


@record
class Sharded(Format):
    """A dense, sparse or ragged table with one more axis, for the device, after the batch axes.

    Successors keep their numbers in the whole model. A device that is one state short has a spare
    row, whose results are dropped.
    """

    blocks: Format
    mesh: Mesh = static()
    states: int = static()

    @property
    def _rank(self) -> int:
        return jax.tree.leaves(self.blocks)[0].ndim - TABLE_AXES

    def batch_shape(self, states: int, actions: int) -> Shape:
        size = self.states, jax.tree.leaves(self.blocks)[0].shape[-2]
        if size != (states, actions):
            raise ValueError(
                f"transitions are sharded for (S, A) = {size}, but the rewards have "
                f"{(states, actions)}"
            )
        return batch_of(self.blocks, self._rank)

    def floats(self) -> list[AnyArray]:
        return [x for x in jax.tree.leaves(self.blocks) if jnp.issubdtype(x.dtype, jnp.floating)]

    def normalised(self, states: int, actions: int, dtype: np.dtype) -> tuple[Format, Rows]:
        table, found = _normalised(self, actions, dtype)
        mass, broken, terms, roundings, lost = (as_array("transitions", x) for x in found)
        problem = "has a negative or non-finite entry, or a successor that is not a state"
        fault = Fault("transitions", broken[..., None], mass[..., None], problem)
        return table, Rows(mass, terms, roundings, [fault], lost)

    def scaled(self, factor: AnyArray | None) -> "Sharded":
        return self if factor is None else _scaled(self, factor)

    def tabulated(self) -> Format:
        raise ValueError("a sharded table is never gathered; use the model from before sharding")

    def _on_each[T](self, function: Callable[..., T], *shared: AnyArray) -> T:
        """Run `function(own rows, *shared)` on each device. The results gain the device's axis."""
        rank = self._rank

        def one(blocks: Format, *given: AnyArray) -> T:
            result = function(jax.tree.map(lambda x: x.squeeze(rank), blocks), *given)
            return jax.tree.map(lambda x: jnp.expand_dims(x, rank), result)

        split = split_at(self.mesh, rank).spec
        specs = (split, *[PartitionSpec()] * len(shared))
        # The kernels start some loops from constants, which the check of varying types refuses.
        run = jax.shard_map(one, mesh=self.mesh, in_specs=specs, out_specs=split, check_vma=False)
        return run(self.blocks, *shared)

    def _own(self, x: Array, axis: int = 0) -> Array:
        """Within `_on_each`, the entries of this device's states, with 0 for a spare row."""
        devices = self.mesh.size
        spare = [(0, -self.states % devices if i == axis else 0) for i in range(x.ndim)]
        dealt = jnp.pad(x, spare).reshape(*x.shape[:axis], -1, devices, *x.shape[axis + 1 :])
        return lax.dynamic_index_in_dim(dealt, lax.axis_index(AXIS), axis + 1, keepdims=False)

    def _by_state(self, function: Callable[..., Array], *shared: Array) -> Array:
        return gathered(self._on_each(function, *shared), self.mesh, self.states)

    def expected_next_value(self, value: Array) -> Array:
        return self._by_state(lambda block, v: block.expected_next_value(v), value)

    def expected_change(self, value: Array) -> Array:
        return self._by_state(lambda block, v: _change(block, v, self._own(v)), value)

    def chain_product(self, weights: Array, value: Array) -> Array:
        def mixed(block: Format, weights: Array, value: Array) -> Array:
            return total(self._own(weights) * block.expected_next_value(value), 1)

        return self._by_state(mixed, weights, value)

    def inflow(self, flow: Array) -> Array:
        def pushed(block: Format, flow: Array) -> Array:
            return jax.vjp(block.expected_next_value, flow[:, 0])[1](self._own(flow))[0]

        return lax.with_sharding_constraint(self._on_each(pushed, flow).sum(0), whole(self.mesh))

    def cost(self, lanes: int) -> float:
        return self.blocks.cost(lanes) / self.mesh.size

    def matrix_cost(self, states: int) -> float:
        return math.inf  # every device would hold the whole matrix

    def sample(self, key: Array, state: Array, action: Array) -> Array:
        row, device = jnp.divmod(state, self.mesh.size)
        drawn = self._on_each(lambda block, *where: block.sample(*where), key, row, action)
        return lax.with_sharding_constraint(drawn, whole(self.mesh))[device]


def refuse_other_mesh(mesh: Mesh) -> None:
    """Raise if the caller has set a mesh of their own, which JAX would not mix with this one."""
    current = jax.sharding.get_abstract_mesh()
    if not current.empty and current != mesh.abstract_mesh:
        raise ValueError(
            "a sharded model brings its own mesh, so build and use it outside jax.set_mesh and "
            "jax.shard_map"
        )


def whole(mesh: Mesh) -> NamedSharding:
    """The placement of an array that every device holds in full."""
    return NamedSharding(mesh, PartitionSpec())


def split_at(mesh: Mesh, axis: int) -> NamedSharding:
    """The placement of an array that has the device on this axis."""
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, AXIS))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def gathered(parts: Array, mesh: Mesh, states: int, axis: int = 0) -> Array:
    """One all-gather, from `[..., n, rows, ...]` to `[..., S, ...]` on every device."""
    parts = lax.with_sharding_constraint(parts, whole(mesh)).swapaxes(axis, axis + 1)
    ordered = parts.reshape(*parts.shape[:axis], -1, *parts.shape[axis + 2 :])
    return lax.slice_in_dim(ordered, 0, states, axis=axis)


def _change(block: Format, value: Array, own: Array) -> Array:
    """`expected_change` for the rows of some states, whose values are `own`."""
    if isinstance(block, Dense):
        return lax.map(lambda row: product(row[0], value - row[1]), (block.probs, own))
    head = block.head if isinstance(block, Ragged) else block
    assert isinstance(head, Sparse)
    states, actions, width = head.probs.shape
    tables = head.next_states.reshape(-1, width), head.probs.reshape(-1, width)
    rows = materialised(weighted_rows(*tables, value, jnp.repeat(own, actions, 0)))
    if isinstance(block, Ragged):
        base = take(own, block.pairs // actions)
        overflow = weighted_rows(block.next_states, block.probs, value, base)
        rows = scatter_add(rows, block.pairs, overflow)
    return rows.reshape(states, actions, -1)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normalised(table: Sharded, actions: int, dtype: np.dtype) -> tuple[Sharded, list[Array]]:
    """Each device rescales its own rows. Only `[S, A]` findings travel."""

    def check(block: Format) -> tuple[Format, tuple[AnyArray, ...]]:
        block, rows = block.normalised(table.states, actions, dtype)
        flags = (jnp.any(fault.bad, -1) for fault in rows.faults)
        broken = functools.reduce(jnp.logical_or, flags)
        return block, (rows.mass, broken, rows.terms, rows.roundings, rows.underflow)

    blocks, (mass, broken, *counts) = table._on_each(check)
    found = [gathered(x, table.mesh, table.states, table._rank) for x in (mass, broken)]
    found += [x.max(-1) for x in counts]
    found = lax.with_sharding_constraint(found, whole(table.mesh))
    return dataclasses.replace(table, blocks=blocks), found


@jax.jit
def _scaled(table: Sharded, factor: AnyArray) -> Sharded:
    def scale(block: Format, factor: Array) -> Any:
        rows = block.scaled(table._own(factor, table._rank))
        return rows if isinstance(rows, Format) else Dense(rows)

    return dataclasses.replace(table, blocks=table._on_each(scale, factor))
