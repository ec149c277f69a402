"""A store of release 0.1 is known by its numbers, because its fingerprint cannot be recomputed.

One backup of a stored lane under the offered model has three outcomes. If it moves the values by
more than the stored bound allows, the model is another one. If it shows them to be as accurate as
a solve would make them today, the lane is kept. Otherwise its chunk is solved again.
"""

from pathlib import Path

import numpy as np
from scipy.special import xlogy

from softdp._api.solve import solve
from softdp._api.steps import q_values, soft_value
from softdp._core.precision import precision
from softdp._model.mdp import MDP
from softdp._sweep import arrays
from softdp._sweep.arrays import Chunks
from softdp._sweep.grid import Grid

ROUNDINGS = 16  # that the stored numbers and the backup which checks them may add
# A backup of values within ε of the truth moves them by 2ε at most. Q and the policy were taken
# one iterate before the values, and get as much again.
BOUNDS = 4
# Release 0.1 made Q equal for actions that were closer than this share of the largest value.
TIES = {"float32": 5e-6, "float64": 5e-10}
BLOCK = 2**21  # entries of Q at a time, which keeps memory flat

type Lanes = dict[str, np.ndarray]  # stored variables, each with one leading axis of lanes


class AnotherModelError(Exception):
    """The stored numbers cannot have come from the offered model."""


def misfits(path: Path, grid: Grid) -> list[str]:
    """Which of "grid" and "model" the store's axes contradict."""
    found, rank = set(), len(grid.shape)
    for name, ours in grid.coords().items():
        theirs = arrays.labels(path, name)
        if theirs is not None and not arrays.same_labels(ours, theirs):
            found.add("grid" if name in grid.axes else "model")
    for name, x in grid.variables().items():
        if (array := arrays.opened(path, name)) is None:
            continue
        layout = arrays.dims(array), array.shape
        if name == "status" and layout != (x.dims, x.shape):
            return ["grid"]
        if layout != (x.dims, x.shape):
            found.add("model" if array.shape[:rank] == grid.shape else "grid")
    return sorted(found)


def chunk_shape(path: Path, grid: Grid) -> tuple[int, ...]:
    for name in grid.variables():
        if (array := arrays.opened(path, name)) is not None:
            return array.chunks[: len(grid.shape)]
    raise ValueError(f"{path} has lost all its arrays, and was left as it is. Delete it.")


def kept(chunks: Chunks, grid: Grid, tol: float | None) -> np.ndarray:
    """A flag for each chunk that need not be solved again. Raises `AnotherModelError`."""
    flags = np.zeros(chunks.counts, bool)
    names = ("error_bound", "value", "start_value", *grid.tables)
    for region in grid.regions(chunks.chunk):  # release 0.1 put one model in each
        mdp = grid.model(tuple(part.start for part in region[grid.rank :]))
        if mdp.final_value is not None:  # release 0.1 took only finite ones
            _require(np.isfinite(np.asarray(mdp.final_value)))
        index = chunks.index(region)
        stored = {name: x for name in names if (x := chunks.read(name, index)) is not None}
        if "value" not in stored or "error_bound" not in stored:
            continue
        alphas, accurate = grid.axes["alpha"][region[0]], []
        discounts = grid.axes["discount"][region[1]] if grid.sweeps_discount else [None]
        for column, discount in enumerate(discounts):
            shape = len(alphas), len(discounts)
            lanes = {
                name: x.reshape(shape + x.shape[len(region) :])[:, column]
                for name, x in stored.items()
            }
            model = mdp if discount is None else mdp.replace(discount=discount)
            accurate.append(_is_accurate(model, lanes | {"alpha": alphas}, tol))
        flags[index] = all(accurate) and chunks.is_finished(index)
    return flags


def blocks(mdp: MDP, lanes: Lanes, chosen: np.ndarray) -> np.ndarray:
    """The numbers of the chosen lanes in rows of one length, which compiles once."""
    size = min(len(lanes["alpha"]), max(1, BLOCK // (lanes["value"][0].size * mdp.num_actions)))
    return np.resize(chosen, (-(-chosen.size // size), size))


def starts_agree(mdp: MDP, lanes: Lanes) -> np.bool_:
    """Whether the stored start values follow from the stored values and this model's start."""
    first = lanes["value"].reshape(len(lanes["alpha"]), -1, mdp.num_states)[:, 0]
    initial, limits = np.asarray(mdp.initial), np.finfo(mdp.dtype)
    terms = np.where(initial > 0, first, 0).astype(np.float64) * initial
    margin = ROUNDINGS * float(limits.eps) * mdp.num_states**0.5 * np.abs(terms).sum(-1)
    margin = np.nan_to_num(margin, posinf=0) + limits.tiny
    return np.isclose(terms.sum(-1), lanes["start_value"], rtol=0, atol=margin).all()


def _is_accurate(mdp: MDP, lanes: Lanes, tol: float | None) -> bool:
    """Whether all these lanes of one model are kept. One that failed says nothing, and is not."""
    count = len(lanes["alpha"])
    usable = np.flatnonzero(np.isfinite(lanes["value"]).reshape(count, -1).all(1))
    if not usable.size:
        return False
    rows = blocks(mdp, lanes, usable)
    excess = np.concatenate(
        [_excess(mdp, {name: x[block] for name, x in lanes.items()}, tol) for block in rows]
    )
    if mdp.horizon is None and mdp.discount == 1:
        return False  # without a discount, a wrong answer can be a fixed point too
    if excess.max() <= 1:
        return usable.size == count
    # A small residual may stand for a large error, so a solve is the sharper test of the model.
    worst = rows.ravel()[excess.argmax()]
    fresh = solve(mdp, lanes["alpha"][worst], strict=False)
    error = np.abs(np.asarray(fresh.value) - lanes["value"][worst]).max()
    if error > 2 * (lanes["error_bound"][worst] + float(fresh.error_bound)):
        raise AnotherModelError
    return False


@np.errstate(invalid="ignore", over="ignore")  # another model may give anything, and is refused
def _excess(mdp: MDP, lanes: Lanes, tol: float | None) -> np.ndarray:
    """For each lane, its residual over what today's accuracy allows, in the worst state."""
    eps, live = float(np.finfo(mdp.dtype).eps), ~np.asarray(mdp.terminal)
    rewards, weights = np.asarray(mdp.rewards), np.asarray(mdp.action_weights)
    alpha, bound = (lanes[name].reshape(-1, 1, 1) for name in ("alpha", "error_bound"))
    value = after = lanes["value"].reshape(len(alpha), -1, mdp.num_states)  # [lane, time, state]
    if mdp.final_value is not None:
        after = np.concatenate(
            [value[:, 1:], np.broadcast_to(mdp.final_value, value[:, :1].shape)], 1
        )
    q = np.asarray(q_values(mdp, after))
    best = np.where(live, soft_value(q, alpha.astype(mdp.dtype), weights=weights), 0)
    residual = np.abs(best - value)

    largest = np.maximum(np.abs(value), np.abs(after)).max((1, 2), keepdims=True) + alpha
    # An undiscounted lane may have no bound. It stopped at a residual below `tol`, or a tiny one.
    bound = np.where(np.isfinite(bound), bound, (tol or 0) + eps**0.5 * largest)
    slack = BOUNDS * bound + ROUNDINGS * eps * largest
    _require(residual <= slack)
    _require_same_outputs(mdp, lanes, q, best, slack + TIES[mdp.dtype.name] * largest)

    own = np.abs(rewards[np.arange(mdp.num_states), q.argmax(-1)])
    scale = np.maximum(np.abs(value) + own + alpha, np.finfo(mdp.dtype).tiny / eps)
    accuracy = precision(mdp.dtype).promise * scale
    leak = max(1 - float(mdp.discount), 1 / (mdp.horizon or np.inf))
    allowed = leak * (accuracy if tol is None else np.maximum(tol, bound)) + ROUNDINGS * eps * scale
    # Release 0.1 judged ties by the rounding of the largest value, which no residual shows.
    return np.maximum(residual / allowed, live * eps * largest / accuracy).max((1, 2))


def _require_same_outputs(
    mdp: MDP, lanes: Lanes, q: np.ndarray, best: np.ndarray, slack: np.ndarray
) -> None:
    """Check the variables that show parts of a model on which its values do not depend."""
    rounding = ROUNDINGS * float(np.finfo(mdp.dtype).eps)
    if "start_value" in lanes:
        _require(starts_agree(mdp, lanes))
    allowed = q > -np.inf
    q = np.where(allowed, q, 0).astype(np.float64)
    if "q" in lanes:
        stored = lanes["q"].reshape(q.shape)
        close = np.abs(stored - q) <= slack[..., None] + rounding * np.abs(q)
        _require(np.where(allowed, close, stored == -np.inf))
    if "policy" in lanes:
        policy = lanes["policy"].reshape(q.shape).astype(np.float64)
        weights = np.where(allowed, mdp.action_weights, 1).clip(np.finfo(mdp.dtype).tiny)
        entropy = policy * np.log(weights) - xlogy(policy, policy)
        terms = policy * (q - best[..., None]) + lanes["alpha"].reshape(-1, 1, 1, 1) * entropy
        _require(allowed | (policy == 0))
        _require(np.asarray(mdp.terminal) | (terms.sum(-1) >= -slack))


def _require(holds: np.ndarray | np.bool_) -> None:
    if not holds.all():
        raise AnotherModelError
