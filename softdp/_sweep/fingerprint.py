"""What makes two sweeps the same."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from softdp._formats.operator import Operator
from softdp._mdp import MDP, parts_of
from softdp._sweep.grid import Grid

_expected = jax.jit(Operator.expected)


def fingerprint(grid: Grid, tol: float | None, max_iter: int | None) -> dict[str, str]:
    """One entry for each thing that a result depends on. Every model is built and hashed."""
    axes = [(name, labels.tolist()) for name, labels in grid.axes.items()]
    return {
        "precision": grid.first.dtype.name,
        "grid": _digest([json.dumps(axes)]),
        "model": _digest(x for point in grid.points() for x in _contents(grid.model(point))),
        "tolerance": repr(tol),
        "max_iter": repr(max_iter),
        "choice of fields": " ".join(grid.fields),
    }


def _contents(mdp: MDP) -> Iterator[Any]:
    parts = parts_of(mdp)
    yield json.dumps([mdp.horizon, mdp.state_names, mdp.action_names])
    for path, leaf in jax.tree.leaves_with_path(parts):
        yield jax.tree_util.keystr(path)
        yield leaf
    if isinstance(parts.kernel, Operator):
        # A linear map is known by what it does to random vectors, whatever its code closes over.
        probes = np.random.RandomState(0).standard_normal((mdp.num_states, 2))
        yield _expected(parts.kernel, probes.astype(mdp.dtype))


def _digest(items: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for item in items:
        array = (
            np.frombuffer(item.encode(), np.uint8) if isinstance(item, str) else np.asarray(item)
        )
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.ravel().view(np.uint8).data)
    return digest.hexdigest()
