"""A store that release 0.2 began resumes only if today's solver gives the values that it holds.

The lanes that may have changed are solved again from their stored values, which is quick where
those are right, and are compared with them state by state.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from softdp._api.evaluate import evaluate
from softdp._api.solve import solve
from softdp._core.precision import precision
from softdp._core.status import Status
from softdp._model.mdp import MDP, arrays_of, from_model_arrays
from softdp._sweep import adoption
from softdp._sweep.adoption import Lanes
from softdp._sweep.arrays import Chunks
from softdp._sweep.grid import Grid

# Stamps record this. It rises whenever the same sweep would give other values than before.
REVISION = 1
SOLVED = Status.CONVERGED, Status.PRECISION_LIMIT  # the lanes that have values


def first_change(
    chunks: Chunks, finished: np.ndarray, grid: Grid, tol: float | None, *, everywhere: bool
) -> str | None:
    """Describe the first stored value that would now differ, if there is one.

    If the store is not known to be of these models, it must be checked `everywhere`.
    """
    for mdp, labels, lanes in _runs(chunks, finished, grid):
        usable = np.isin(lanes["status"], SOLVED)
        suspect = usable & (everywhere | _may_have_changed(mdp, labels, lanes["value"], tol))
        for block in adoption.blocks(mdp, lanes, np.flatnonzero(suspect)):
            part = {name: x[block] for name, x in lanes.items()}
            if everywhere and not adoption.starts_agree(mdp, part):
                return "start_value differs"
            if everywhere:  # its bounds may be those of a coarser `tol`, and excuse nothing
                part["error_bound"] = np.minimum(part["error_bound"], tol or 0)
            if change := _change(mdp, labels, part, grid, tol):
                return change
    return None


def without_failures(chunks: Chunks, finished: np.ndarray) -> np.ndarray:
    """The finished chunks in which every lane converged. The others may fare better today."""
    flags = finished.copy()
    for index in map(tuple, np.argwhere(finished).tolist()):
        flags[index] = not np.any(chunks.read("status", index))
    return flags


def _runs(
    chunks: Chunks, finished: np.ndarray, grid: Grid
) -> Iterator[tuple[MDP, dict[str, Any], Lanes]]:
    """The runs of temperatures in the finished chunks, each with its model and its other labels."""
    for region in grid.regions(chunks.chunk):
        if not finished[index := chunks.index(region)]:
            continue
        names = "value", "start_value", "error_bound", "status"
        stored = {name: x for name in names if (x := chunks.read(name, index)) is not None}
        if len(stored) < len(names):  # every lane has failed
            continue
        for place in np.ndindex(stored["status"].shape[1:]):
            point = tuple(part.start + i for part, i in zip(region[1:], place, strict=True))
            axes = zip(list(grid.axes.items())[1:], point, strict=True)
            labels = {name: x[i] for (name, x), i in axes}
            mdp = grid.model(point[grid.rank - 1 :])
            mdp = mdp.replace(discount=labels["discount"]) if grid.sweeps_discount else mdp
            lanes = {name: x[:, *place] for name, x in stored.items()}
            yield mdp, labels, lanes | {"alpha": grid.axes["alpha"][region[0]]}


def _may_have_changed(
    mdp: MDP, labels: dict[str, Any], value: np.ndarray, tol: float | None
) -> np.ndarray | bool:
    """A flag for each lane, from the ways in which release 0.2 could be wrong."""
    model = arrays_of(mdp)
    if labels.get("risk") and (model.outcomes is not None or _underflows(mdp)):
        return True
    if mdp.horizon is not None:
        return False
    if np.any(np.asarray(mdp.discount) == 1):
        return True
    # A state's scale is at least the size of its value.
    small = (np.abs(value) < _smallest_reward(mdp)) & ~np.asarray(mdp.terminal)
    return small.any(-1) & (tol is None)


def _underflows(mdp: MDP) -> bool:
    return bool(arrays_of(mdp).underflow)


def _smallest_reward(mdp: MDP) -> float:
    """Release 0.2 solved no state to a finer scale than this."""
    model = arrays_of(mdp)
    prizes = 0 if model.terminal_value is None else np.asarray(model.terminal_value)[..., None]
    sizes = np.abs(np.asarray(model.rewards) + prizes)
    return float(sizes.min(where=sizes > 0, initial=np.inf))


@np.errstate(invalid="ignore", over="ignore")  # values may be infinite
def _change(
    mdp: MDP, labels: dict[str, Any], lanes: Lanes, grid: Grid, tol: float | None
) -> str | None:
    """Solve some lanes again, and describe the first difference that neither solve may have."""
    stored, risk = lanes["value"], labels.get("risk", 0.0)
    init = None if mdp.horizon else np.where(np.isfinite(stored), stored, 0)
    options = {"tol": tol, "init": init, "regulariser": grid.regulariser, "risk": risk}
    fresh = solve(mdp, lanes["alpha"], strict=False, **options)
    values, statuses, bounds = map(np.asarray, (fresh.value, fresh.status, fresh.error_bound))
    share, limits = 2 * precision(mdp.dtype).promise, np.finfo(mdp.dtype)
    for lane, (old, new) in enumerate(zip(stored, values, strict=True)):
        point = {"alpha": lanes["alpha"][lane]} | labels
        where = ", ".join(f"{name}={label}" for name, label in point.items())
        if risk and _underflows(mdp) and statuses[lane] != lanes["status"][lane]:
            return f"the lane at {where} is now {Status(statuses[lane]).name}"
        error = np.where(old == new, 0, np.abs(old - new))
        bound = np.nan_to_num(lanes["error_bound"][lane] + bounds[lane], posinf=0)
        size = np.where(np.isfinite(new), np.abs(new), 0)
        close = error <= np.maximum(share * size, limits.tiny / limits.eps)
        if tol is not None:
            close |= error <= bound
        elif not close.all():
            scale = size + _collected(mdp, fresh.policy[lane], lanes["alpha"][lane])
            # Very long episodes may miss the default accuracy, but never their bounds.
            close |= error <= np.fmax(share * scale, bound * ~(scale < _smallest_reward(mdp)))
        if not close.all():
            index = np.unravel_index(np.where(close, -1, error / size).argmax(), old.shape)
            return f"at {where}, state {index[-1]} has {old[index]:.10g} and now {new[index]:.10g}"
    return None


def _collected(mdp: MDP, policy: jax.Array, alpha: float) -> np.ndarray:
    """The size of what a policy collects from each state, with α for the bonus of each step.

    Where rewards cancel, a value is accurate only to a share of this. It is NaN if it diverges.
    """
    model = arrays_of(mdp)
    rewards = jnp.abs(model.rewards) + float(alpha)
    sizes = dataclasses.replace(
        model,
        rewards=jnp.where(jnp.isfinite(rewards), rewards, -jnp.inf),
        terminal_value=jax.tree.map(jnp.abs, model.terminal_value),
        final_value=jax.tree.map(lambda x: jnp.abs(jnp.nan_to_num(x, neginf=0)), model.final_value),
        outcomes=None,
    )
    result = evaluate(from_model_arrays(sizes, (None, None)), policy, strict=False)
    return np.where(result.converged, result.value, np.nan)
