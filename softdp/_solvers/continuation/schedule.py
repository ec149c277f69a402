"""The order of work for `halving` depends only on the shape of the grid, so NumPy lays it out."""

import functools
import math
from typing import NamedTuple

import numpy as np

from softdp._core.arrays import AnyArray, Shape
from softdp._solvers.continuation.prediction import NEIGHBOURS

FIRST_SHARE = 4  # along a line, at most one lane in this many is solved cold
FEWEST_COLD = 5  # lanes; fewer would predict the next level no better than a cold start


class Schedule(NamedTuple):
    """B blocks of L places in the grid, which fall into levels."""

    blocks: AnyArray  # [B, L]; the last of a level repeats a place to fill up
    level: AnyArray  # [places]: 0 is solved cold, and each later one leans on those before
    direction: AnyArray  # [places]: the one along which a place is predicted
    neighbours: AnyArray  # [places, NEIGHBOURS], in order; the last repeats if there are fewer


@functools.lru_cache(maxsize=32)
def schedule(shape: Shape, width: int) -> Schedule:
    """Start from a coarse grid, and halve its spacing along one direction after another."""
    grid = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    level, direction = np.zeros((2, grid.size), np.int32)
    neighbours = np.zeros((grid.size, NEIGHBOURS), np.int32)
    counts: list[int] = []
    wanted = max(width, FEWEST_COLD)
    for number, size in enumerate(shape):
        share = round((wanted / math.prod(counts)) ** (1 / (len(shape) - number)))
        counts.append(max(min(share, size // FIRST_SHARE), 2))
    nodes = [_spread(size, count) for size, count in zip(shape, counts, strict=True)]
    levels = [grid[np.ix_(*nodes)].ravel()]
    for number, size in enumerate(shape):
        while len(known := nodes[number]) < size:
            counts[number] = 2 * counts[number] - 1
            new = nodes[number] = np.setdiff1d(_spread(size, counts[number]), known)
            places = np.moveaxis(grid[np.ix_(*nodes)], number, -1)
            first = np.searchsorted(known, new) - NEIGHBOURS // 2
            first = np.clip(first, 0, max(len(known) - NEIGHBOURS, 0))
            window = known[np.minimum(first[:, None] + np.arange(NEIGHBOURS), len(known) - 1)]
            step = math.prod(shape[number + 1 :])
            neighbours[places] = places[..., None] + (window - new[:, None]) * step
            level[places], direction[places] = len(levels), number
            levels.append(np.sort(places, None))
            nodes[number] = np.union1d(known, new)
    blocks = [np.pad(x, (0, -len(x) % width), "edge") for x in levels if len(x)]
    return Schedule(np.concatenate(blocks).reshape(-1, width), level, direction, neighbours)


def _spread(size: int, count: int) -> np.ndarray:
    return np.linspace(0, size - 1, min(count, size)).round().astype(int)
