"""This module keeps the processes of a `jax.distributed` job in step. A lone one sends nothing."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def several() -> bool:
    return jax.process_count() > 1


def share[T](mesh: Mesh, tree: T) -> T:
    """Arrays that every process holds, copied to every device."""
    everywhere = NamedSharding(mesh, PartitionSpec())
    if not several():
        return jax.device_put(tree, everywhere)
    return jax.tree.map(
        lambda x: jax.make_array_from_process_local_data(everywhere, np.asarray(x), x.shape), tree
    )


def gather(tree: dict[str, jax.Array]) -> dict[str, np.ndarray]:
    """Sharded arrays, whole and in the memory of every host."""
    if several():
        tree = multihost_utils.process_allgather(tree, tiled=True)
    return jax.tree.map(np.asarray, tree)


def require_same(text: str) -> None:
    """Raise in every process unless all of them pass the same text."""
    differs = np.array([from_leader(lambda: text) != text])
    if multihost_utils.process_allgather(differs).any():
        raise ValueError("every process must call sweep with the same model and arguments")


def from_leader(function: Callable[[], Any]) -> Any:
    """Run a function in process 0. Its JSON result, or its failure, reaches every process."""
    if not several():
        return function()
    result = failure = None
    if jax.process_index() == 0:
        try:
            result = function()
        except Exception as error:
            _broadcast([None, [isinstance(error, ValueError), str(error)]])
            raise
    result, failure = _broadcast([result, None])
    if failure:
        raise (ValueError if failure[0] else OSError)(f"in process 0: {failure[1]}")
    return result


def _broadcast(message: Any) -> Any:
    data = np.frombuffer(json.dumps(message).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    data = multihost_utils.broadcast_one_to_all(np.resize(data, size))
    return json.loads(np.asarray(data, np.uint8).tobytes())
