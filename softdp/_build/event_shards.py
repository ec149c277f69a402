"""Each device evaluates a step function for its own states, so that none holds the whole table."""

__lazy_modules__ = ["scipy"]

from scipy import sparse

import functools
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Literal
from jax.sharding import Mesh, PartitionSpec

from softdp._core.programs import constants_of
from softdp._build.environments.words import is_key
from softdp._build.event_rows import ENTRY_BYTES, Events, Given, Totals, evaluate_rows
from softdp._build.placement import (
    dealt_states,
    extent,
    joined,
    largest_anywhere,
    own_devices,
    padded,
    require_same,
    spans_processes,
)
from softdp._core.arrays import AnyArray, is_traced
from softdp._core.memory import TooLargeError
from softdp._transitions.base import Format
from softdp._transitions.ragged import from_csr
from softdp._transitions.sharded import AXIS, Sharded, gathered
from softdp._transitions.sparse import Sparse

ADDRESS = re.compile("0x[0-9a-f]+")  # a program may print where a function lies in memory


def sharded_table(model: Events, given: Given, mesh: Mesh, room: float) -> tuple[Sharded, Totals]:
    """A table with at most `room` bytes on each device, and the `[S, A]` totals."""
    if spans_processes(mesh):
        _require_same_step(model, given, mesh)
    states, devices = dealt_states(mesh, model.states), own_devices(mesh)
    if is_traced(evaluate_rows(model, given, states[min(devices), :1])):
        if states.shape[1] * model.actions * model.events * ENTRY_BYTES > room:
            raise _too_large(mesh, room)
        blocks, totals = _unmerged(model, mesh, given, states)
    else:
        made = [_merged(model, given, states[i], device, room) for i, device in devices.items()]
        # The processes agree on a failure too, or the others would wait for the one that raised.
        counts = [(1, 0, 0) if own is None else (0, *extent(own[0])) for own in made]
        failed, width, pieces = largest_anywhere(mesh, counts)
        if failed:
            raise _too_large(mesh, room)
        made = [(padded(block, width, pieces), own) for block, own in filter(None, made)]
        blocks, totals = jax.tree.map(functools.partial(joined, mesh, 0), *made)
    totals = jax.tree.map(lambda x: gathered(x, mesh, model.states), totals)
    return Sharded(blocks, mesh, model.states), totals


def _require_same_step(model: Events, given: Given, mesh: Mesh) -> None:
    """No two processes make the same rows, so they compare the step's program and its inputs."""
    first = np.zeros((), np.int32)
    program = jax.make_jaxpr(model.outcomes)(given.params, first, first[None])
    text = f"{model.states} {model.actions} {model.events} {ADDRESS.sub('', str(program))}"
    with jax.ensure_compile_time_eval():
        constants = [
            jax.random.key_data(x) if is_key(x) else x for x in map(_array, constants_of(program))
        ]
    require_same(mesh, (given, constants), text)


def _array(x: Any) -> AnyArray:
    return x if isinstance(x, Array) else np.asarray(x)


def _too_large(mesh: Mesh, room: float) -> TooLargeError:
    return TooLargeError(
        f"the table needs more than {room:,.0f} bytes on one of the {mesh.size} devices. Use more "
        "devices, raise max_table_bytes, or leave out mesh to recompute the rows in each backup."
    )


def _merged(
    model: Events, given: Given, states: np.ndarray, device: Any, room: float
) -> tuple[Format, Totals] | None:
    """The rows of these states on this device, and their totals, if they fit in `room` bytes."""
    chunk, size, pieces = min(model.chunk, len(states)), 0, []
    given = jax.device_put(jax.device_get(given), device)
    for part in np.pad(states, (0, -len(states) % chunk), "edge").reshape(-1, chunk):
        pieces.append(model.merged(evaluate_rows(model, given, jax.device_put(part, device))))
        size += pieces[-1][0].nnz * ENTRY_BYTES
        if size > room:
            return None
    matrices, totals = zip(*pieces, strict=True)
    matrix = sparse.vstack(matrices, format="csr")
    matrix.resize(len(states) * model.actions, model.states)
    block = jax.device_put(from_csr(matrix, model.actions), device)
    return block, Totals.of_chunks(totals, len(states))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _unmerged(model: Events, mesh: Mesh, given: Given, states: Array) -> tuple[Format, Totals]:
    """Traced rows cannot be merged, so they keep one entry for each event."""
    rows = jax.vmap(jax.vmap(model.rows, (None, 0)), (None, 0))
    specs = PartitionSpec(), PartitionSpec(AXIS)
    run = jax.shard_map(rows, mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False)
    successors, probs, totals = run(given, states)
    return Sparse(successors, probs), totals
