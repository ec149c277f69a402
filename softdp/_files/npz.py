"""A model as NumPy arrays, named like the arguments of `MDP`. Nothing is pickled."""

import dataclasses
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from softdp._arrays import as_array, to_device
from softdp._checks import Checks, require_memory
from softdp._formats.ragged import PIECE, Ragged
from softdp._formats.sparse import Sparse
from softdp._mdp import MDP, parts_of

VERSION = 1
SPARSE = ("next_states", "probs")
OVERFLOW = ("overflow_pairs", "overflow_next_states", "overflow_probs")
OPTIONS = ("action_mask", "terminal", "exit_prob", "action_weights", "initial", "final_value")
PLAIN = ("horizon", "state_names", "action_names")  # not arrays in a model
KNOWN = ("transitions", *SPARSE, "rewards", "discount", *OPTIONS, *PLAIN)


def write(path: Path, mdp: MDP) -> None:
    parts, leaves = parts_of(mdp), jax.tree.leaves(mdp.transitions)
    names = ("transitions",) if len(leaves) == 1 else SPARSE + OVERFLOW
    arrays = {
        "softdp_model": VERSION,
        **dict(zip(names, leaves, strict=False)),
        "rewards": mdp.rewards,
        "discount": parts.discount,
        "complement": parts.complement,
        "action_weights": None if parts.log_weights is None else mdp.action_weights,
        **{name: getattr(parts, name) for name in OPTIONS if hasattr(parts, name)},
        **{name: getattr(mdp, name) for name in PLAIN},
    }
    with path.open("wb") as file:
        np.savez_compressed(file, **{name: x for name, x in arrays.items() if x is not None})


def read(path: Path, discount: Any) -> MDP:
    arrays = _arrays(path)
    version = np.ravel(arrays.pop("softdp_model", VERSION)).tolist()
    if version != [VERSION]:
        raise ValueError(f"it has model format {version}; upgrade softdp to read it")
    complement = arrays.pop("complement", None)
    if discount is not None:
        arrays["discount"], complement = discount, None
    if unknown := set(arrays) - {*KNOWN, *OVERFLOW}:
        raise ValueError(f"unknown arrays {sorted(unknown)}; the names are {', '.join(KNOWN)}")
    for name in set(PLAIN) & set(arrays):
        if arrays[name].ndim != (name != "horizon") or arrays[name].dtype.kind == "S":
            raise ValueError(f"{name} must be {'an integer' if name == 'horizon' else 'strings'}")
        arrays[name] = arrays[name].tolist()
    mdp = MDP(_transitions(arrays), *_take(arrays, "rewards", "discount"), **arrays)
    return mdp if complement is None else _with_complement(mdp, complement)


def _arrays(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        require_memory(size, "unpacking it", "Use a sparse table.")
        with np.load(path, allow_pickle=False) as file:
            return {name: np.asarray(x) for name, x in file.items()}
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"it is damaged, or not an .npz file ({error})") from None


def _take(arrays: dict[str, Any], *names: str) -> list[Any]:
    if missing := [name for name in names if name not in arrays]:
        raise ValueError(f"it has no {' and no '.join(missing)}")
    return [arrays.pop(name) for name in names]


def _transitions(arrays: dict[str, Any]) -> Any:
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

    def indices(name: str, x: np.ndarray, size: int) -> np.ndarray:
        if x.dtype.kind not in "iu":
            raise ValueError(f"{name} must be integers, got {x.dtype}")
        return Checks().within(name, x, 0, size - 1, f"in [0, {size})", 0).astype(np.int32)

    return Ragged(
        Sparse(indices("next_states", head.next_states, states), head.probs),
        indices("overflow_pairs", pairs, states * actions),
        indices("overflow_next_states", successors, states),
        probs,
    )


def _with_complement(mdp: MDP, complement: np.ndarray) -> MDP:
    """Restore 1 − γ, which holds digits that a float32 γ has lost."""
    parts, complement = parts_of(mdp), as_array("complement", complement)
    if complement.shape != parts.complement.shape or not np.all(
        (complement >= 0) & (abs(complement - parts.complement) <= np.finfo(mdp.dtype).eps)
    ):
        raise ValueError("complement is not 1 - discount; remove it if the discount was edited")
    parts = dataclasses.replace(parts, complement=to_device(complement, mdp.dtype))
    return MDP.tree_unflatten((mdp.state_names, mdp.action_names), (parts,))
