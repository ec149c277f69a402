"""Two sweeps are the same if their settings, their grid and their models' public content agree.

Stores depend on every constant here and on the order of the numbers, so none of them may change.

A model's numbers may move by rounding when a kernel or a machine changes, and a hash of rounded
numbers would still change whenever one of them lies near the middle of two steps. So each number
is rounded to a whole count of steps, the counts are hashed, and the parity of each count is kept.
Numbers offered later are rounded to the nearest counts of those parities. They give the same hash
if each has moved by less than half a step, and another if any has moved by one and a half.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from typing import IO

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse, special

from softdp._api.steps import q_values
from softdp._model.mdp import MDP, arrays_of, from_model_arrays
from softdp._regularisers.base import Regulariser
from softdp._regularisers.shannon import SHANNON
from softdp._sweep.constants import operator_numbers
from softdp._sweep.grid import Grid, untraced
from softdp._transitions.base import Format
from softdp._transitions.operator import Operator
from softdp._transitions.outcomes import Outcomes

# Random vectors that stand for the transitions. Two states will not agree in three of them.
PROBES = 3
# The steps, in roundings of the model's precision.
GIVEN_STEP = 8  # numbers that are taken as given, or are a short sum over events
RESCALED_STEP = 64  # numbers that are divided by their sum, or pass through a logarithm
PROBE_STEP = 16  # averages of numbers between −1 and 1
# The step of a row's mean log-probability, well above the rounding of a logarithm near −700.
LOG_STEP = {"float32": 2.0**-16, "float64": 2.0**-34}
# A regulariser is known by its bonus of this many policies. The spreads of their logarithms cover
# these powers of ten, so they run from nearly uniform to nearly deterministic.
POLICIES, SPREADS = 256, (-1, 2)
EXTREME_POWER = 8  # shares of the largest reward are raised to this, so that the largest count most
BLOCK = 2**20  # entries of a table at a time, which keeps the temporaries small

type Position = tuple[np.ndarray, np.ndarray]  # whole steps, rounded down, and "is past the middle"


def settings(grid: Grid, tol: float | None, max_iter: int | None) -> dict[str, str | None]:
    """One entry for each thing but the models that a result depends on."""
    axes = [(name, labels.tolist()) for name, labels in grid.axes.items()]
    return {
        "precision": grid.first.dtype.name,
        "grid": hashlib.sha256(json.dumps(axes).encode()).hexdigest(),
        "tolerance": repr(tol),
        "max_iter": repr(max_iter),
        "choice of fields": " ".join(grid.fields),
        "regulariser": None if grid.regulariser == SHANNON else type(grid.regulariser).__name__,
    }


def of_models(grid: Grid, parities: IO[bytes], *, follow: bool = False) -> dict[str, str]:
    """Build and hash every model. The parities are written, or with `follow` read and obeyed.

    `content` does not depend on the format of the transitions. `tables` also tells apart
    probabilities too small to move an average, but only between models of the same `formats`.
    There is a `regulariser` unless it is the default one, and under risk there are `outcomes`.
    """
    content, formats, tables = (hashlib.sha256() for _ in range(3))

    def counts(position: Position) -> bytes:
        below, upper = (x.ravel() for x in position)
        if not follow:
            nearest = below + upper
            parities.write(np.packbits((nearest & 1).astype(bool)).tobytes())
        else:
            packed = np.frombuffer(parities.read(-(-below.size // 8)), np.uint8)
            nearest = below + ((below ^ np.unpackbits(packed, count=below.size)) & 1)
        return nearest.astype(nearest.dtype.newbyteorder("<"), copy=False).tobytes()

    digests = {"content": content, "formats": formats, "tables": tables}
    if grid.regulariser != SHANNON:
        bonuses = _bonuses(grid.regulariser, grid.first)
        digests["regulariser"] = hashlib.sha256(b"".join(map(counts, bonuses)))
    gambles = False
    shape = PROBES, grid.first.num_states
    probes = np.random.RandomState(0).uniform(-1, 1, shape).astype(grid.first.dtype)
    for mdp in (step for point in grid.points() for step in _steps(grid.model(point))):
        model = arrays_of(mdp)
        gambles |= model.outcomes is not None
        public = jax.tree.map(np.asarray, untraced(_public(mdp, probes)))
        # 1 − γ holds the digits that a float32 γ has lost.
        discount = [float(model.discount), float(model.one_minus_discount)]
        outline = [public["live"].shape, mdp.horizon, mdp.state_names, mdp.action_names, discount]
        content.update(json.dumps(outline).encode())
        content.update(np.packbits(public["live"]).tobytes())
        for position in _positions(public):
            content.update(counts(position))
        for extra in (model.terminal_value, model.state_discount, model.state_one_minus_discount):
            if extra is not None and np.any(extra):
                content.update(counts(_relative(np.asarray(extra), GIVEN_STEP)))
        live = public["live"].ravel()
        if isinstance(transitions := mdp.transitions, Operator):
            numbers = operator_numbers(transitions, probes[0])
            formats.update(json.dumps([x.size for x in numbers]).encode())
            logs = _dealt_logs(numbers, live.size, probes.dtype)
        else:
            formats.update(bytes([True]))
            logs = np.where(live, _mean_logs(transitions, live.size, probes), 0)
        tables.update(counts(_absolute(logs, LOG_STEP[mdp.dtype.name])))
    if "risk" in grid.axes:  # these parities come last, since stores of release 0.2 lack them
        digests["outcomes"] = outcomes = hashlib.sha256()
        for mdp in (x for point in grid.points() if gambles for x in _steps(grid.model(point))):
            outcomes.update(b"|" + b"".join(map(counts, _outcomes(mdp, probes[0]))))
    return {name: digest.hexdigest() for name, digest in digests.items()}


def _steps(mdp: MDP) -> Iterator[MDP]:
    """The model, or if it changes with time, one that stands still for each of its steps."""
    model = arrays_of(mdp)
    for time in range(model.horizon or 1 if model.timed else 1):
        yield from_model_arrays(model.at(time), (mdp.state_names, mdp.action_names))


def differences(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    """Which of "model" and "regulariser" differ between two results of `of_models`."""
    differs = {name for name in ours if ours[name] != theirs.get(name)}
    model = "content" in differs or ("tables" in differs and "formats" not in differs)
    model |= "outcomes" in differs and "outcomes" in theirs
    return ["model"] * model + ["regulariser"] * ("regulariser" in differs)


def _outcomes(mdp: MDP, probe: np.ndarray) -> Iterator[Position]:
    """For gains and for losses: the extreme, and three moments that are weighted by successor.

    No sum has terms of both signs, and none depends on the order or the splitting of outcomes.
    """
    if not isinstance(outcomes := arrays_of(mdp).outcomes, Outcomes):
        return
    live = np.asarray(mdp.action_mask & ~mdp.terminal[:, None])[..., None]
    probs = np.where(live, outcomes.probs, 0).astype(np.float64)
    successors = (
        np.arange(probs.shape[-1]) if outcomes.next_states is None else outcomes.next_states
    )
    weights = probs * (1 + np.append(probe, 1) / 2)[np.asarray(successors)]
    for sign in (1, -1):
        sizes = np.where(probs > 0, sign * np.asarray(outcomes.rewards), 0).clip(0)
        extreme = sizes.max(-1, keepdims=True)
        near = (sizes / np.where(extreme > 0, extreme, 1)) ** EXTREME_POWER
        for x in (weights * sizes / 2, weights * np.sqrt(sizes), extreme, weights * near):
            yield _relative(x.sum(-1).astype(mdp.dtype), RESCALED_STEP)


def _bonuses(regulariser: Regulariser, mdp: MDP) -> list[Position]:
    """The largest bonus of some fixed policies, and each bonus as a share of that."""
    scores = np.random.RandomState(0).uniform(-1, 0, (POLICIES, mdp.num_actions))
    policies = special.softmax(scores * np.logspace(*SPREADS, POLICIES)[:, None], axis=1)
    with jax.default_matmul_precision("highest"):
        bonuses = jax.jit(jax.vmap(regulariser.bonus))(policies.astype(mdp.dtype))
    bonuses, limits = np.asarray(bonuses, mdp.dtype), np.finfo(mdp.dtype)
    largest = np.maximum(np.abs(bonuses).max(keepdims=True), limits.tiny)
    shares = _absolute(bonuses / largest, RESCALED_STEP * float(limits.eps))
    return [_relative(largest, RESCALED_STEP), shares]


@jax.jit
def _public(mdp: MDP, probes: Array) -> dict[str, Array]:
    """What a user can see of a model, with 0 in the entries that the model ignores."""
    live = mdp.action_mask & ~mdp.terminal[:, None]  # so only a terminal state has no live action
    unpaid = from_model_arrays(
        dataclasses.replace(arrays_of(mdp), terminal_value=None), (None, None)
    )
    bare = unpaid.replace(rewards=jnp.zeros_like(mdp.rewards), discount=1.0)
    pairs = {
        "rewards": mdp.rewards,
        "exit_prob": mdp.exit_prob,
        "action_weights": mdp.action_weights,
        "averages": q_values(bare, probes),
    }
    final = jnp.zeros(0, mdp.dtype) if mdp.final_value is None else mdp.final_value
    states = {"live": live, "initial": mdp.initial, "final_value": final}
    return states | {name: jnp.where(live, x, 0) for name, x in pairs.items()}


def _positions(public: dict[str, np.ndarray]) -> Iterator[Position]:
    for name in ("rewards", "exit_prob", "final_value"):
        yield _relative(public[name], GIVEN_STEP)
    for name in ("action_weights", "initial"):
        yield _relative(public[name], RESCALED_STEP)
    for average in public["averages"]:
        yield _absolute(average, PROBE_STEP * float(np.finfo(average.dtype).eps))


def _relative(x: np.ndarray, step: int) -> Position:
    """Count in neighbouring floats from zero, so that a huge entry does not blur a small one."""
    rank = np.abs(x).view(f"i{x.itemsize}")
    rank = np.where(x < 0, -rank, rank)
    rank[x == -np.inf] = np.iinfo(rank.dtype).min  # it is no rounding of the lowest finite number
    return rank // step, (rank & (step - 1)) >= step // 2


def _absolute(x: np.ndarray, step: float) -> Position:
    steps = x / step  # exact, because every step is a power of two
    below = np.floor(steps)
    return below.astype(f"i{x.itemsize}"), steps - below >= 0.5


def _dealt_logs(numbers: list[np.ndarray], rows: int, dtype: np.dtype) -> np.ndarray:
    """Deal the numbers out to the rows in turn, and give the mean logarithm of each row's sizes."""
    sums, dealt, start = np.zeros(rows), np.zeros(rows), 0
    for x in numbers:
        for first in range(0, x.size, BLOCK):
            sizes = np.abs(x[first : first + BLOCK], dtype=np.float64)
            used = np.flatnonzero((sizes >= np.finfo(dtype).tiny) & (sizes < np.inf))
            places = (start + first + used) % rows
            np.add.at(sums, places, np.log(sizes[used]))
            np.add.at(dealt, places, 1)
        start += x.size
    return sums / np.maximum(dealt, 1)


def _mean_logs(transitions: Array | Format, rows: int, probes: np.ndarray) -> np.ndarray:
    """For each row, a mean of the logarithms of its probabilities, weighted by successor."""
    weights = 1 + probes[0].astype(np.float64) / 2
    table = jax.tree.map(np.asarray, transitions)
    if isinstance(table, np.ndarray):
        table = table.reshape(rows, -1)
    else:
        pairs, successors, probs = table.entries()
        table = sparse.csr_array((probs, (pairs, successors)), (rows, len(weights)))
    means, step = [], max(1, BLOCK * rows // max(table.size, 1))
    for start in range(0, rows, step):
        block = sparse.csr_array(table[start : start + step], dtype=np.float64)
        block.data[block.data < np.finfo(probes.dtype).tiny] = 0  # as a device may flush them
        block.eliminate_zeros()
        block.data = np.log(block.data)
        means.append(block @ weights / np.maximum(np.diff(block.indptr), 1))
    return np.concatenate(means)
