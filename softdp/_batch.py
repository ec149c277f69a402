"""Broadcast batches, run as blocks of lanes.

Every leaf given to these functions leads with the same number of batch axes, `rank`, and has
length one on the axes that it does not vary along. Nothing shared is copied per lane.

Lanes that share their transitions form a *group*. A group is cut into *blocks*, inside which the
lane is the last axis of every array, of length L or 1, so that one pass over the transitions
serves the whole block.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from softdp._arrays import Array, lenient

Shape = tuple[int, ...]
BlockFunction = Callable[[Any, Any], Any]  # (kernel, fields with lanes last) -> lanes last


def batch_of(tree: Any, rank: int) -> Shape:
    """The batch shape that the leaves broadcast to."""
    return np.broadcast_shapes((1,) * rank, *(x.shape[:rank] for x in jax.tree.leaves(tree)))


def raise_rank(tree: Any, extra: int) -> Any:
    """Put `extra` batch axes of length one in front of every leaf."""
    return jax.tree.map(lambda x: x.reshape((1,) * extra + x.shape), tree) if extra else tree


def broadcast_map(function: Callable, rank: int, *args: Any) -> Any:
    """Apply a function of one lane to a broadcast batch, with `vmap`."""
    if rank == 0:
        return function(*args)
    leaves, tree = jax.tree.flatten(args)
    return jax.vmap(
        lambda *parts: broadcast_map(function, rank - 1, *jax.tree.unflatten(tree, parts)),
        in_axes=[None if len(x) == 1 else 0 for x in leaves],
        axis_size=batch_of(leaves, 1)[0],
    )(*(x[0] if len(x) == 1 else x for x in leaves))


def absorbs_vmap(function: Callable) -> Callable:
    """Make the caller's `vmap` one more batch axis of a function that broadcasts."""
    wrapped = jax.custom_batching.custom_vmap(lenient(function))

    @wrapped.def_vmap
    def rule(size: int, batched: list, *args: Any) -> tuple[Any, Any]:
        out = wrapped(*jax.tree.map(lambda x, b: x if b else x[None], list(args), batched))
        return out, jax.tree.map(lambda _: True, out)

    return wrapped


def on_cpu() -> bool:
    """Whether to size blocks for a CPU's cache or for an accelerator's width."""
    return jax.default_backend() == "cpu"


def nbytes(tree: Any, rank: int = 0) -> int:
    """The size of one lane's share of the leaves."""
    return sum(math.prod(x.shape[rank:]) * x.dtype.itemsize for x in jax.tree.leaves(tree))


class Group:
    """The lanes that share one kernel, numbered in row-major order over `shape`."""

    def __init__(self, kernel: Any, fields: Any, shape: Shape, lane_bytes: int) -> None:
        self.kernel, self.fields, self.shape = kernel, fields, shape
        self.size = math.prod(shape)
        room = max(3 * 2**20, nbytes(kernel) // 2) if on_cpu() else 2**28
        widest = min(room // lane_bytes, 256 if on_cpu() else 2**16)
        worthwhile = min(widest, self.size)
        if worthwhile < 2 or kernel.cost(worthwhile) > kernel.cost(1) / 3:
            self.width = 1  # alone, a lane can drop the actions that its policy does not use
        else:
            self.width = min(2 ** int(math.log2(widest)), self.size)

    def block(self, lanes: Array) -> Any:
        """The fields of these lanes, with the lane as the last axis."""
        rank = len(self.shape)
        coordinates = jnp.unravel_index(lanes, self.shape) if rank else ()

        def gather(x: Array) -> Array:
            if math.prod(x.shape[:rank]) == 1:
                return x.reshape(*x.shape[rank:], 1)
            index = tuple(i if n > 1 else 0 for i, n in zip(coordinates, x.shape, strict=False))
            return jnp.moveaxis(x[index], 0, -1)

        return jax.tree.map(gather, self.fields)

    def run(self, function: BlockFunction) -> Any:
        """Apply a function to every block. Results have the lane first."""
        blocks = -(-self.size // self.width)
        lanes = np.minimum(np.arange(blocks * self.width), self.size - 1).astype(np.int32)
        lanes = lanes.reshape(blocks, self.width)
        if blocks == 1:
            return self._lanes_first(function(self.kernel, self.block(lanes[0])), self.width)
        function = jax.jit(function)  # traced once, for its shapes and for the loop
        shapes = jax.eval_shape(lambda: function(self.kernel, self.block(lanes[0])))
        return self.fill(lambda _, ids: function(self.kernel, self.block(ids)), shapes, lanes)

    def fill(self, step: Callable, shapes: Any, lanes: Array, *extras: Any) -> Any:
        """Run `step(results so far, lanes[i], *extras[i])` for each block in turn, in place."""

        def write(results: Any, inputs: tuple) -> tuple[Any, None]:
            ids = inputs[0]
            block = self._lanes_first(step(results, *inputs), len(ids))
            return jax.tree.map(lambda whole, part: whole.at[ids].set(part), results, block), None

        empty = jax.tree.map(lambda x: jnp.zeros((self.size, *x.shape[:-1]), x.dtype), shapes)
        return lax.scan(write, empty, (lanes, *extras))[0]

    @staticmethod
    def _lanes_first(block: Any, width: int) -> Any:
        return jax.tree.map(
            lambda x: jnp.moveaxis(jnp.broadcast_to(x, (*x.shape[:-1], width)), -1, 0), block
        )


def map_groups(
    function: Callable[[Group], Any],
    kernel: Any,
    fields: Any,
    rank: int,
    lane_bytes: int,
    inner: tuple[int, ...] | None = None,
) -> Any:
    """Apply a function to each group, and give its results the batch's shape.

    Args:
        lane_bytes: the size of one lane's Q.
        inner: the axes that run inside a group; by default, all that the kernel is constant on.
    """
    batch = batch_of((kernel, fields), rank)
    if inner is None:
        inner = tuple(axis for axis, n in enumerate(batch_of(kernel, rank)) if n == 1)
    outer = tuple(axis for axis in range(rank) if axis not in inner)
    outer_shape, inner_shape = (tuple(batch[axis] for axis in axes) for axes in (outer, inner))
    groups = math.prod(outer_shape)

    def one(number: Array) -> Any:
        at = dict(zip(outer, jnp.unravel_index(number, outer_shape) if outer else (), strict=True))

        def part(x: Array, rest: Any) -> Array:
            index = [(at[a] if x.shape[a] > 1 else 0) if a in at else rest for a in range(rank)]
            return x[tuple(index)]

        own_kernel = jax.tree.map(lambda x: part(x, 0), kernel)
        own_fields = jax.tree.map(lambda x: part(x, slice(None)), fields)
        return function(Group(own_kernel, own_fields, inner_shape, lane_bytes))

    # A CPU does best with one model in its cache at a time, unless the models are tiny.
    group_bytes = nbytes(kernel, rank) + lane_bytes * math.prod(inner_shape)
    together = min(groups, (2**16 if on_cpu() else 2**28) // group_bytes)
    if groups == 1:
        results = raise_rank(one(np.int32(0)), 1)
    elif together < 8:
        results = lax.map(one, jnp.arange(groups, dtype=np.int32))
    else:
        rounds = -(-groups // together)
        together = -(-groups // rounds)
        numbers = jnp.minimum(jnp.arange(rounds * together, dtype=np.int32), groups - 1)
        results = lax.map(jax.vmap(one), numbers.reshape(rounds, together))
        results = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:groups], results)

    def arrange(x: Array) -> Array:
        x = x.reshape(outer_shape + inner_shape + x.shape[2:])
        return jnp.moveaxis(x, range(rank), outer + inner)

    return jax.tree.map(arrange, results)
