"""`shard` splits the table of a finished model over the devices of a mesh."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from softdp._build.placement import (
    around,
    dealt_states,
    joined,
    line_of,
    own_devices,
    require_same,
)
from softdp._core.arrays import AnyArray, concrete, is_traced, lenient, namespace
from softdp._model.mdp import MDP, arrays_of
from softdp._transitions.base import Format
from softdp._transitions.dense import Dense
from softdp._transitions.pooled import Pooled
from softdp._transitions.ragged import Ragged
from softdp._transitions.sharded import Sharded, split_at
from softdp._transitions.sparse import Sparse


@lenient
def shard(mdp: MDP, mesh: Mesh | None = None) -> MDP:
    """Split the transitions of a model over several devices.

    Each of n devices keeps about 1/n of the table, and all of the rewards, values and results.
    Under `jax.distributed`, every process calls this with the same model. For a table that is too
    large to build in one place, pass `mesh` to `from_events`. See :doc:`/topics/sharding`.

    Args:
        mdp: A model, or a batch of them, with a table of any format and any number of states.
        mesh: A `jax.sharding.Mesh`. All its devices are used, whatever its axes are. By default
            the model is split over all of JAX's devices.

    Returns:
        An `MDP` that gives the same answers.

    Raises:
        ValueError: If the transitions are an `Operator`, the model is already split over other
            devices, or the processes were given different models.

    Example:
        >>> import softdp
        >>> mdp = softdp.shard(softdp.problems.forest())
        >>> softdp.q_values(mdp, [0, 0, 10])[:, 0].round().tolist()
        [0.0, 8.0, 12.0]
    """
    model, mesh = arrays_of(mdp), line_of(mesh)
    table, rank = model.kernel, model.discount.ndim
    if isinstance(table, Sharded):
        if table.mesh != mesh:
            raise ValueError("mdp is already sharded over other devices; shard the original model")
        return around(mdp, table)
    if not isinstance(table, Dense | Sparse | Ragged | Pooled):
        raise ValueError(
            "shard needs a table: an Operator gives all its rows at once, so it cannot be split. "
            "Use softdp.Sparse, or from_events(..., mesh=mesh)."
        )
    traced = is_traced(table)
    if not traced:  # its device may have no room to spare
        table = jax.tree.map(concrete, table)
    require_same(mesh, table)
    places = range(mesh.size) if traced else own_devices(mesh)
    blocks = _blocks(table, dealt_states(mesh, mdp.num_states), places)
    if traced:
        split = jax.tree.map(lambda *parts: jnp.stack(parts, rank), *blocks)
        split = jax.lax.with_sharding_constraint(split, split_at(mesh, rank))
    else:
        split = jax.tree.map(functools.partial(joined, mesh, rank), *blocks)
    return around(mdp, Sharded(split, mesh, mdp.num_states))


def _blocks(table: Format, states: np.ndarray, places: Iterable[int]) -> list[Format]:
    """The rows of the devices at these places, which hold the `[n, rows]` states."""

    def rows(table: Format, place: int) -> Any:
        if isinstance(table, Pooled):  # only this device's rows are written out
            return Pooled(table.index[..., states[place], :], table.pool).tabulated()
        return jax.tree.map(lambda x: x[..., states[place], :, :], table)

    if not isinstance(table, Ragged):
        return [rows(table, place) for place in places]
    pairs = concrete(table.pairs)
    if pairs is None:
        raise ValueError("the rows of this table have uneven lengths, so shard it outside jit")
    devices, actions = len(states), table.head.probs.shape[-2]
    owner = pairs // actions % devices
    renumbered = pairs // (actions * devices) * actions + pairs % actions
    most = max(int((owner == i).sum(-1).max()) for i in range(devices))

    def block(place: int) -> Ragged:
        order = np.argsort(owner != place, -1, kind="stable")[..., :most]
        used = np.take_along_axis(owner, order, -1) == place

        def pieces(x: AnyArray) -> AnyArray:
            return namespace(x).take_along_axis(x, order[..., None], -2) * used[..., None]

        last = states.shape[1] * actions - 1  # for empty pieces, so that the pairs stay in order
        own = np.where(used, np.take_along_axis(renumbered, order, -1), last)
        return Ragged(rows(table.head, place), own, pieces(table.next_states), pieces(table.probs))

    return [block(place) for place in places]
