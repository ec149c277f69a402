"""This format keeps a model as arrays named like the arguments of `MDP`. Nothing is pickled."""

import dataclasses
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from softdp._core.arrays import AnyArray, as_array, to_device
from softdp._core.checks import Checks
from softdp._core.memory import require_memory
from softdp._model.arrays import criteria_for
from softdp._model.mdp import MDP, arrays_of, from_model_arrays
from softdp._transitions.base import Format
from softdp._transitions.ragged import PIECE, Ragged
from softdp._transitions.sparse import Sparse

VERSION = 1
SPARSE = ("next_states", "probs")
OVERFLOW = ("overflow_pairs", "overflow_next_states", "overflow_probs")
OPTIONS = ("action_mask", "terminal", "exit_prob", "action_weights", "initial", "final_value")
PLAIN = ("horizon", "state_names", "action_names")  # not arrays in a model
KNOWN = ("transitions", *SPARSE, "rewards", "discount", *OPTIONS, *PLAIN)


def write(path: Path, mdp: MDP) -> None:
    model, leaves = arrays_of(mdp), jax.tree.leaves(mdp.transitions)
    names = ("transitions",) if len(leaves) == 1 else SPARSE + OVERFLOW
    arrays = {
        "softdp_model": VERSION,
        **dict(zip(names, leaves, strict=False)),
        "rewards": mdp.rewards,
        "discount": model.discount,
        "complement": model.one_minus_discount,
        "action_weights": None if model.log_weights is None else mdp.action_weights,
        **{name: getattr(model, name) for name in OPTIONS if hasattr(model, name)},
        **{name: getattr(mdp, name) for name in PLAIN},
    }
    with path.open("wb") as file:
        np.savez_compressed(file, **{name: x for name, x in arrays.items() if x is not None})


def read(path: Path, discount: ArrayLike | None) -> MDP:
    arrays: dict[str, Any] = _arrays(path)  # they become the keyword arguments of `MDP`
    version = np.ravel(arrays.pop("softdp_model", VERSION)).tolist()
    if version != [VERSION]:
        raise ValueError(f"it has model format {version}; upgrade softdp to read it")
    one_minus_discount = arrays.pop("complement", None)
    if discount is not None:
        arrays["discount"], one_minus_discount = discount, None
    if unknown := set(arrays) - {*KNOWN, *OVERFLOW}:
        raise ValueError(f"unknown arrays {sorted(unknown)}; the names are {', '.join(KNOWN)}")
    for name in set(PLAIN) & set(arrays):
        if arrays[name].ndim != (name != "horizon") or arrays[name].dtype.kind == "S":
            raise ValueError(f"{name} must be {'an integer' if name == 'horizon' else 'strings'}")
        arrays[name] = arrays[name].tolist()
    transitions = _transitions(arrays)
    rewards, discounts = _take(arrays, "rewards", "discount")
    mdp = MDP(transitions, rewards, discounts, **arrays)
    return mdp if one_minus_discount is None else _with_one_minus_discount(mdp, one_minus_discount)


def _arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        require_memory(size, "unpacking it", "Use a sparse table.")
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


def _with_one_minus_discount(mdp: MDP, one_minus_discount: AnyArray) -> MDP:
    """Restore 1 − γ, which holds digits that a float32 γ has lost."""
    model, one_minus_discount = arrays_of(mdp), as_array("complement", one_minus_discount)
    if one_minus_discount.shape != model.one_minus_discount.shape or not np.all(
        (one_minus_discount >= 0)
        & (abs(one_minus_discount - model.one_minus_discount) <= np.finfo(mdp.dtype).eps)
    ):
        raise ValueError("complement is not 1 - discount; remove it if the discount was edited")
    restored, criteria = (
        to_device(one_minus_discount, mdp.dtype),
        criteria_for(one_minus_discount, mdp.horizon),
    )
    model = dataclasses.replace(model, one_minus_discount=restored, criteria=criteria)
    return from_model_arrays(model, (mdp.state_names, mdp.action_names))
