"""These helpers handle a broadcast batch without copying what its lanes share.

Every leaf of such a batch leads with the same number of batch axes, `rank`, and has length one on
the axes that it does not vary along.
"""

import math
from collections.abc import Callable

import jax
import numpy as np

from softdp._core.arrays import Shape, lenient


def batch_of(tree: object, rank: int) -> Shape:
    """The batch shape that the leaves broadcast to."""
    return np.broadcast_shapes((1,) * rank, *(x.shape[:rank] for x in jax.tree.leaves(tree)))


def nbytes(tree: object, rank: int = 0) -> int:
    """The size of one lane's share of the leaves."""
    return sum(math.prod(x.shape[rank:]) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def raise_rank[T](tree: T, extra: int) -> T:
    """Put `extra` batch axes of length one in front of every leaf."""
    return jax.tree.map(lambda x: x.reshape((1,) * extra + x.shape), tree) if extra else tree


def broadcast_map[T](function: Callable[..., T], rank: int, *args: object) -> T:
    """Apply a function of one lane to a broadcast batch, with `vmap`."""
    if rank == 0:
        return function(*args)
    leaves, tree = jax.tree.flatten(args)
    return jax.vmap(
        lambda *own: broadcast_map(function, rank - 1, *jax.tree.unflatten(tree, own)),
        in_axes=[None if len(x) == 1 else 0 for x in leaves],
        axis_size=batch_of(leaves, 1)[0],
    )(*(x[0] if len(x) == 1 else x for x in leaves))


def absorbs_vmap[T](function: Callable[..., T]) -> Callable[..., T]:
    """Make the caller's `vmap` one more batch axis of a function that broadcasts."""
    wrapped = jax.custom_batching.custom_vmap(lenient(function))

    @wrapped.def_vmap
    def rule(size: int, batched: list, *args: object) -> tuple[T, T]:
        out = wrapped(*jax.tree.map(lambda x, b: x if b else x[None], list(args), batched))
        return out, jax.tree.map(lambda _: True, out)

    return wrapped
