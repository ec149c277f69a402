"""This format keeps a model as arrays named like the arguments of `MDP`. Nothing is pickled."""

import dataclasses
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from softdp._core.arrays import AnyArray, as_array
from softdp._core.checks import Checks, common_batch
from softdp._core.markers import PerState, PerStep, unmarked
from softdp._core.memory import host_limit, require_memory
from softdp._io.outcomes import restored, to_save
from softdp._model.arrays import criteria_for
from softdp._model.construction import with_arrays
from softdp._model.mdp import MDP, arrays_of, from_model_arrays, with_model_arrays
from softdp._transitions.base import Format
from softdp._transitions.outcomes import Averaged, Outcomes
from softdp._transitions.ragged import PIECE, Ragged
from softdp._transitions.sparse import Sparse

VERSIONS = (1, 2, 3)  # a file gets the lowest one that has all its arrays
MARKERS = {"per_state": PerState, "per_step": PerStep}  # lists of the arguments that have them
SINCE_2 = ("terminal_value", *MARKERS)
OUTCOMES = ("outcome_next_states", "outcome_probs", "outcome_rewards")
SINCE_3 = (*OUTCOMES, "averaged", "underflow")
SPARSE = ("next_states", "probs")
OVERFLOW = ("overflow_pairs", "overflow_next_states", "overflow_probs")
OPTIONS = ("action_mask", "terminal", "exit_prob", "action_weights", "initial", "final_value")
PLAIN = ("horizon", "state_names", "action_names")  # not arrays in a model
KNOWN = ("transitions", *SPARSE, "rewards", "discount", *OPTIONS, *PLAIN, *SINCE_2)


def write(path: Path, mdp: MDP) -> None:
    model = arrays_of(mdp)
    optional = [name for name in (*OPTIONS, *SINCE_2) if getattr(model, name, None) is not None]
    optional += ["action_weights"] * (model.log_weights is not None)
    names = "transitions", "rewards", "discount", *optional
    fields = {name: unmarked(getattr(mdp, name)) for name in names}
    arrays = {name: x for name, (x, _, _) in fields.items()}
    leaves = jax.tree.leaves(arrays.pop("transitions"))
    arrays |= zip(("transitions",) if len(leaves) == 1 else SPARSE + OVERFLOW, leaves, strict=False)
    arrays |= {name: getattr(mdp, name) for name in PLAIN}
    per_step = [name for name, (_, by_step, _) in fields.items() if by_step]
    if isinstance(outcomes := to_save(model), Outcomes):
        table, by_step, _ = unmarked(mdp._marked(outcomes))
        arrays |= zip(OUTCOMES, (table.next_states, table.probs, table.rewards), strict=True)
        per_step += ["outcomes"] * by_step
    arrays["averaged"] = isinstance(outcomes, Averaged) or None
    arrays["underflow"] = model.at(0).underflow if np.any(model.underflow) else None
    arrays["per_step"] = per_step or None
    arrays["per_state"] = ["discount"] if fields["discount"][2] else None
    arrays["complement"] = getattr(model, _complement_of(mdp)).reshape(arrays["discount"].shape)
    arrays = {name: x for name, x in arrays.items() if x is not None}
    version = 3 if arrays.keys() & SINCE_3 else 2 if arrays.keys() & SINCE_2 else 1
    with path.open("wb") as file:
        np.savez_compressed(file, softdp_model=version, **arrays)


def read(path: Path, discount: ArrayLike | None) -> MDP:
    arrays: dict[str, Any] = _arrays(path)  # they become the keyword arguments of `MDP`
    version = np.ravel(arrays.pop("softdp_model", 1)).tolist()
    if version not in [[known] for known in VERSIONS]:
        raise ValueError(f"it has model format {version}; upgrade softdp to read it")
    one_minus_discount = arrays.pop("complement", None)
    for_risk = {name: arrays.pop(name) for name in SINCE_3 if name in arrays}
    if unknown := set(arrays) - {*KNOWN, *OVERFLOW}:
        raise ValueError(f"unknown arrays {sorted(unknown)}; the names are {', '.join(KNOWN)}")
    for name in set(PLAIN) & set(arrays):
        if arrays[name].ndim != (name != "horizon") or arrays[name].dtype.kind == "S":
            raise ValueError(f"{name} must be {'an integer' if name == 'horizon' else 'strings'}")
        arrays[name] = arrays[name].tolist()
    arrays["transitions"] = _transitions(arrays)
    per_step = list(map(str, np.ravel(arrays.get("per_step", []))))
    arrays["per_step"] = [name for name in per_step if name != "outcomes"]
    for key, marker in MARKERS.items():
        for name in map(str, np.ravel(arrays.pop(key, []))):
            arrays[name] = marker(*_take(arrays, name))
    if discount is not None:
        arrays["discount"], one_minus_discount = discount, None
    transitions, rewards, discounts = _take(arrays, "transitions", "rewards", "discount")
    mdp = MDP(transitions, rewards, discounts, **arrays)
    if one_minus_discount is not None:
        mdp = _with_one_minus_discount(mdp, one_minus_discount)
    return _with_risk_arrays(mdp, for_risk, "outcomes" in per_step)


def _with_risk_arrays(mdp: MDP, arrays: dict[str, np.ndarray], per_step: bool) -> MDP:
    """The model with those of the arrays of version 3 that the file has."""
    model = arrays_of(mdp)
    flags = {
        name: Checks().flags(name, as_array(name, arrays.pop(name, np.array(False))), 0)
        for name in ("averaged", "underflow")
    }
    if (lost := flags["underflow"]).any():
        common_batch(underflow=lost.shape, model=mdp.batch_shape)
        if lost.ndim > model.rank:  # the discount that gave it a batch has been replaced
            lost = np.array(True)
        lost = lost[..., None] if model.timed else lost
        model = with_arrays(model, underflow=np.asarray(model.underflow) | lost)
    if flags["averaged"].any():
        if arrays:
            raise ValueError("it has outcome arrays, but is also marked as averaged")
        model = dataclasses.replace(model, outcomes=Averaged())
    elif arrays:
        table = Outcomes(arrays.pop(OUTCOMES[0], None), *_take(arrays, *OUTCOMES[1:]))
        model = restored(model, table, per_step)
    return with_model_arrays(mdp, model)


def _arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        require_memory(size, "unpacking it", "Use a sparse table.", host_limit)
        with np.load(path, allow_pickle=False) as file:
            return {name: np.asarray(x) for name, x in file.items()}
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"it is damaged, or not an .npz file ({error})") from None


def _take(arrays: dict[str, np.ndarray], *names: str) -> list[np.ndarray]:
    if missing := [name for name in names if name not in arrays]:
        raise ValueError(f"it has no {' and no '.join(missing)}")
    return [arrays.pop(name) for name in names]


def _transitions(arrays: dict[str, np.ndarray]) -> np.ndarray | Format:
    if not set(arrays) & {*SPARSE, *OVERFLOW}:
        return _take(arrays, "transitions")[0]
    if "transitions" in arrays:
        raise ValueError("it has both transitions and a sparse table")
    head = Sparse(*_take(arrays, *SPARSE))
    if not set(arrays) & set(OVERFLOW):
        return head
    pairs, successors, probs = _take(arrays, *OVERFLOW)
    pieces = (*pairs.shape[-1:], PIECE)
    if not (
        successors.shape[-2:] == probs.shape[-2:] == pieces
        and {x.ndim for x in (head.probs, head.next_states)} == {pairs.ndim + 2}
        and successors.ndim == probs.ndim == pairs.ndim + 1
    ):
        raise ValueError("the overflow arrays do not match in shape")
    states, actions = head.probs.shape[-3:-1]

    def indices(name: str, x: AnyArray, size: int) -> AnyArray:
        if x.dtype.kind not in "iu":
            raise ValueError(f"{name} must be integers, got {x.dtype}")
        return Checks().within(name, x, 0, size - 1, f"in [0, {size})", 0).astype(np.int32)

    return Ragged(
        Sparse(indices("next_states", head.next_states, states), head.probs),
        indices("overflow_pairs", pairs, states * actions),
        indices("overflow_next_states", successors, states),
        probs,
    )


def _complement_of(mdp: MDP) -> str:
    return "state_" * (arrays_of(mdp).state_discount is not None) + "one_minus_discount"


def _with_one_minus_discount(mdp: MDP, exact: AnyArray) -> MDP:
    """Restore 1 − γ, which holds digits that a float32 γ has lost."""
    model, exact, name = arrays_of(mdp), as_array("complement", exact), _complement_of(mdp)
    rough = np.asarray(getattr(model, name))
    if exact.ndim == rough.ndim - 1 and model.timed:
        exact = np.expand_dims(exact, model.rank)
    fits = exact.ndim == rough.ndim and all(
        ours in (1, theirs) for ours, theirs in zip(exact.shape, rough.shape, strict=True)
    )
    if not fits or not np.all((exact >= 0) & (abs(exact - rough) <= np.finfo(mdp.dtype).eps)):
        raise ValueError("complement is not 1 - discount; remove it if the discount was edited")
    exact = np.broadcast_to(exact, rough.shape)
    least = exact if model.state_discount is None else exact.min(-1)
    model = with_arrays(model, **{name: exact, "one_minus_discount": least})
    model = dataclasses.replace(model, criteria=criteria_for(least, mdp.horizon))
    return from_model_arrays(model, (mdp.state_names, mdp.action_names))
