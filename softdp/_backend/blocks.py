"""A broadcast batch runs as blocks of lanes, in sizes that suit the device.

Lanes that share their transitions form a *group*. A group is cut into *blocks*, inside which the
lane is the last axis of every array, of length L or 1, so that one pass over the transitions
serves the whole block.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from softdp._backend.batching import batch_of, nbytes, raise_rank
from softdp._backend.profile import profile
from softdp._core.arrays import AnyArray, Shape
from softdp._core.memory import free_memory, require_memory, room_beside

WORKING_COPIES = 2.1  # of a lane's Q; XLA plans this much for the leanest method
VECTOR_LANES = 8  # blocks of even size are rounded up to whole vector registers


def bytes_per_device(tree: object) -> int:
    """The size of the leaves, of which those under a node with a `mesh` are split over it."""

    def is_split(node: object) -> bool:
        return isinstance(getattr(node, "mesh", None), jax.sharding.Mesh)

    parts = jax.tree.leaves(tree, is_leaf=is_split)
    return sum(nbytes(x) // (x.mesh.size if is_split(x) else 1) for x in parts)


def block_width(kernel: Any, lanes: int, lane_bytes: int) -> int:
    """How many of these lanes, which share one kernel, to solve together."""
    device = profile()
    # A kernel too large for the cache is better read once for many lanes.
    room = max(device.block_bytes, nbytes(kernel) // 2)
    room = int(min(room, device.block_memory * free_memory()))
    widest = min(room // lane_bytes, device.block_lanes)
    useful = min(widest, lanes)
    shares = useful > 1 and device.block_gain * kernel.cost(useful) <= kernel.cost(1)
    return min(2 ** int(math.log2(widest)), lanes) if shares else 1


def side_by_side(kernel: Any, groups: int, lanes_bytes: int) -> int:
    """How many groups to solve together, each with such a kernel and this much Q."""
    room = min(profile().group_bytes, profile().block_memory * free_memory())
    together = min(groups, int(room // (nbytes(kernel) + lanes_bytes)))
    return together if together >= profile().fewest_side_by_side else 1


class Group[Fields]:
    """The lanes that share one kernel, numbered in row-major order over `shape`.

    For continuation, the lanes may instead have `kernels` of their own. They then run one by one.
    """

    def __init__(
        self, kernel: Any, fields: Fields, shape: Shape, lane_bytes: int, kernels: Any = None
    ) -> None:
        self.kernel, self.fields, self.shape, self.size = kernel, fields, shape, math.prod(shape)
        self.kernels = kernels
        self.width = block_width(kernel, self.size, lane_bytes) if kernels is None else 1

    def kernel_of(self, lanes: AnyArray) -> Any:
        """The kernel of the block with these lanes."""
        if self.kernels is None:
            return self.kernel
        return jax.tree.map(lambda x: x[..., 0], self._gathered(self.kernels, lanes))

    def block(self, lanes: AnyArray) -> Fields:
        """The fields of these lanes, with the lane as the last axis."""
        return self._gathered(self.fields, lanes)

    def _gathered[T](self, tree: T, lanes: AnyArray) -> T:
        rank = len(self.shape)
        coordinates = jnp.unravel_index(lanes, self.shape) if self.size > 1 else ()

        def gather(x: Array) -> Array:
            if math.prod(x.shape[:rank]) == 1:
                return x.reshape(*x.shape[rank:], 1)
            index = tuple(i if n > 1 else 0 for i, n in zip(coordinates, x.shape, strict=False))
            return jnp.moveaxis(x[index], 0, -1)

        return jax.tree.map(gather, tree)

    def widened(self, lane_bytes: int) -> "Group[Fields]":
        """The same group in the widest blocks that fit, for work that needs no cache."""
        wide, device = copy.copy(self), profile()
        fitting = int(device.block_memory * free_memory() // lane_bytes)
        wide.width = max(min(self.size, device.block_lanes, fitting), 1)
        return wide

    def run[T](self, function: Callable[[Any, Fields], T]) -> T:
        """Apply a function of (kernel, fields) to every block. Results have the lane first."""
        blocks = -(-self.size // self.width)
        width = min(self.width, VECTOR_LANES * -(-self.size // (VECTOR_LANES * blocks)))
        numbers = np.arange(blocks * width, dtype=np.int32).reshape(blocks, width)
        lanes = np.minimum(numbers, self.size - 1)
        if blocks == 1:
            return _lanes_first(function(self.kernel, self.block(lanes[0])), self.width)
        function = jax.jit(function)  # traced once, for its shapes and for the loop
        shapes = jax.eval_shape(lambda: function(self.kernel, self.block(lanes[0])))

        def write(results: T, lanes: Array) -> tuple[T, None]:
            return written(results, lanes, function(self.kernel, self.block(lanes))), None

        return lax.scan(write, self.empty(shapes), jnp.asarray(lanes))[0]

    def empty[T](self, shapes: T) -> T:
        """Zeros for the results of all lanes, given the shapes of a block's."""
        return jax.tree.map(lambda x: jnp.zeros((self.size, *x.shape[:-1]), x.dtype), shapes)


def written[T](results: T, lanes: Array, block: T) -> T:
    """The results with a block's in their places. A lane that is repeated has equal results."""
    block = _lanes_first(block, len(lanes))
    return jax.tree.map(lambda whole, part: whole.at[lanes].set(part), results, block)


def _lanes_first[T](block: T, width: int) -> T:
    return jax.tree.map(
        lambda x: jnp.moveaxis(jnp.broadcast_to(x, (*x.shape[:-1], width)), -1, 0), block
    )


def map_groups[Fields, T](
    function: Callable[[Group[Fields]], T],
    kernel: object,
    fields: Fields,
    rank: int,
    lane_bytes: int,
    inner: tuple[int, ...] | None = None,
) -> T:
    """Apply a function to each group, and give its results the batch's shape.

    Args:
        lane_bytes: the size of one lane's Q.
        inner: the axes that run inside a group; by default, all that the kernel is constant on.
    """
    # Under risk, `lane_bytes` is that of a table, which `require_room` has counted already.
    largest = max((nbytes(x, rank) for x in jax.tree.leaves(fields)), default=lane_bytes)
    working = WORKING_COPIES * min(lane_bytes, largest)
    advice = "Free some of it, or use fewer states or actions."
    require_memory(working, "solving one lane", advice, free_memory)
    batch = batch_of((kernel, fields), rank)
    shared = tuple(axis for axis, n in enumerate(batch_of(kernel, rank)) if n == 1)
    inner = shared if inner is None else inner
    outer = tuple(axis for axis in range(rank) if axis not in inner)
    outer_shape, inner_shape = (tuple(batch[axis] for axis in axes) for axes in (outer, inner))
    groups = math.prod(outer_shape)

    def one(number: Array | int) -> T:
        at = dict(zip(outer, jnp.unravel_index(number, outer_shape) if outer else (), strict=True))

        def part(x: Array, rest: int | slice) -> Array:
            index = [(at[a] if x.shape[a] > 1 else 0) if a in at else rest for a in range(rank)]
            return x[tuple(index)]

        own_kernel = jax.tree.map(lambda x: part(x, 0), kernel)
        kernels = None if set(inner) <= set(shared) else kernel
        own_fields, kernels = jax.tree.map(lambda x: part(x, slice(None)), (fields, kernels))
        return function(Group(own_kernel, own_fields, inner_shape, lane_bytes, kernels))

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[rank:], x.dtype), kernel)
    together = side_by_side(shapes, groups, lane_bytes * math.prod(inner_shape))
    if groups == 1:
        results = raise_rank(one(0), 1)
    elif together == 1:
        results = lax.map(one, jnp.arange(groups, dtype=np.int32))
    else:
        turns = -(-groups // together)
        numbers = jnp.minimum(jnp.arange(turns * -(-groups // turns), dtype=np.int32), groups - 1)
        results = lax.map(jax.vmap(one), numbers.reshape(turns, -1))
        results = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:groups], results)

    # Only here are the lanes of the caller's `vmap` known. Every caller reads the first result.
    require_memory(
        working + nbytes(jax.tree.leaves(results)[0]),
        f"solving {math.prod(batch):,} lanes",
        "Use fewer lanes, states or actions.",
        lambda: room_beside(bytes_per_device(kernel) + min(lane_bytes, largest)),
    )

    def arrange(x: Array) -> Array:
        x = x.reshape(outer_shape + inner_shape + x.shape[2:])
        return jnp.moveaxis(x, range(rank), outer + inner)

    return jax.tree.map(arrange, results)
