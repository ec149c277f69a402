"""The host keeps its last analyses of a model's graph, so that a repeated solve skips them."""

import collections
import functools
from collections.abc import Callable

import numpy as np

KEPT = 4  # results of one function: those of two models, and of their transposes


def remembered[T](function: Callable[..., T]) -> Callable[..., T]:
    """Cache a function of arrays by their contents, which are quicker to compare than to hash."""
    kept: collections.deque[tuple[list[np.ndarray], T]] = collections.deque(maxlen=KEPT)

    @functools.wraps(function)
    def wrapped(*arguments: np.ndarray) -> T:
        for known, result in tuple(kept):
            if all(map(np.array_equal, known, arguments)):
                return result
        own = [np.array(x) for x in arguments]
        result = function(*own)
        kept.appendleft((own, result))
        return result

    return wrapped
