"""Each process makes the rows of its own devices, and these functions join them into one table."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from softdp._core.arrays import AnyArray, concrete, is_traced, namespace
from softdp._model.mdp import MDP, arrays_of, from_model_arrays
from softdp._transitions.base import Format
from softdp._transitions.outcomes import Averaged
from softdp._transitions.ragged import PIECE, Ragged
from softdp._transitions.sharded import AXIS, Sharded, gathered, refuse_other_mesh, split_at, whole
from softdp._transitions.sparse import Sparse


def line_of(mesh: Mesh | None) -> Mesh:
    """The devices of a user's mesh, or all devices, on the one axis that sharded tables use."""
    if mesh is not None and (not isinstance(mesh, Mesh) or mesh.empty):
        raise TypeError(f"mesh must be a jax.sharding.Mesh with devices, got {mesh!r}")
    line = Mesh(np.ravel(jax.devices() if mesh is None else mesh.devices), (AXIS,))
    if not line.local_devices:
        raise ValueError("mesh has no device of this process")
    refuse_other_mesh(line)
    return line


def own_devices(mesh: Mesh) -> dict[int, Any]:
    """This process's devices, by their place in the mesh."""
    return {i: device for i, device in enumerate(mesh.devices) if device in mesh.local_devices}


def dealt_states(mesh: Mesh, states: int) -> np.ndarray:
    """The `[n, rows]` states of each device. A spare row repeats the last state."""
    numbers = np.arange(states + -states % mesh.size, dtype=np.int32)
    return np.minimum(numbers, states - 1).reshape(-1, mesh.size).T


def joined(mesh: Mesh, axis: int, *parts: AnyArray) -> Array:
    """One array with the device on `axis`, from the parts of this process's devices."""
    shape = (*parts[0].shape[:axis], mesh.size, *parts[0].shape[axis:])
    with jax.ensure_compile_time_eval():
        placed = [
            jax.device_put(namespace(x).expand_dims(x, axis), device)
            for x, device in zip(parts, own_devices(mesh).values(), strict=True)
        ]
        return jax.make_array_from_single_device_arrays(shape, split_at(mesh, axis), placed)


def largest_anywhere(mesh: Mesh, counts: Sequence[Sequence[int]]) -> list[int]:
    """The maximum over all devices of each count, given those of this process's devices."""
    parts = joined(mesh, 0, *np.array(counts, np.int32)[:, None])
    return np.asarray(gathered(parts, mesh, mesh.size)).max(0).tolist()


def spans_processes(mesh: Mesh) -> bool:
    return len(mesh.local_devices) < mesh.size


def require_same(mesh: Mesh, arrays: Any, text: str = "") -> None:
    """Raise in every process of the mesh unless all pass the same pytree of arrays, and text.

    Of an array that `jit` is tracing, only the shape and the dtype can be compared.
    """
    if not spans_processes(mesh):
        return
    leaves, tree = jax.tree.flatten(arrays)
    digest = hashlib.sha256(f"{text} {tree} {[(x.shape, x.dtype.name) for x in leaves]}".encode())
    for known in map(concrete, leaves):
        if known is not None:
            digest.update(np.ravel(known).view(np.uint8).data)
    words = np.frombuffer(digest.digest(), np.uint16).astype(int).tolist()
    own = words + [-word for word in words]  # so that the maximum also finds the least of each
    with jax.ensure_compile_time_eval():
        if largest_anywhere(mesh, [own] * len(mesh.local_devices)) != own:
            raise ValueError(
                "the processes were given different models. Every process must pass the same "
                "numbers, so check for a seed or a file that differs between them."
            )


def extent(block: Format) -> tuple[int, int]:
    """The width of a sparse or ragged table, and the number of pieces in its overflow."""
    if isinstance(block, Ragged):
        return block.head.probs.shape[-1], block.pairs.shape[-1]
    assert isinstance(block, Sparse)
    return block.probs.shape[-1], 0


def padded(block: Format, width: int, pieces: int) -> Format:
    """One model's sparse or ragged rows, filled up to this `extent` with probability 0."""

    def grown(x: AnyArray, axis: int, size: int, filler: int = 0) -> AnyArray:
        more = [(0, size - n if i == axis else 0) for i, n in enumerate(x.shape)]
        return x if x.shape[axis] == size else namespace(x).pad(x, more, constant_values=filler)

    head = block.head if isinstance(block, Ragged) else block
    head = jax.tree.map(lambda x: grown(x, 2, width), head)
    if not pieces:
        return head
    assert isinstance(head, Sparse)
    if not isinstance(block, Ragged):
        empty = np.zeros((0, PIECE), np.int32)
        block = Ragged(head, empty[:, 0], empty, empty.astype(head.probs.dtype))
    last = head.probs.shape[0] * head.probs.shape[1] - 1  # so that the pairs stay in order
    tables = (grown(x, 0, pieces) for x in (block.next_states, block.probs))
    return Ragged(head, grown(block.pairs, 0, pieces, last), *tables)


def around(mdp: MDP, table: Sharded) -> MDP:
    """The model with this table, and with its other arrays in full on each of the devices."""
    placement = whole(table.mesh)

    def spread(x: Array) -> Array:
        if is_traced(x):
            return jax.lax.with_sharding_constraint(x, placement)
        with jax.ensure_compile_time_eval():
            return jax.make_array_from_callback(x.shape, placement, np.asarray(x).__getitem__)

    model = arrays_of(mdp)
    outcomes = model.outcomes and Averaged()  # no device has room for their whole table
    others = dataclasses.replace(model, kernel=None, outcomes=outcomes)  # type: ignore[arg-type]
    require_same(table.mesh, others)
    others = jax.tree.map(spread, others)
    return from_model_arrays(dataclasses.replace(others, kernel=table), mdp._names)
