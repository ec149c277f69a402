"""`load` and `save` keep models as `.npz` arrays or as tables of outcomes."""

import os
from pathlib import Path
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from softdp._io import npz, table
from softdp._io.output import write_file
from softdp._model.mdp import MDP, arrays_of, refuse_sharded
from softdp._transitions.operator import Operator

FORMATS = {".npz": npz, ".csv": table, ".tsv": table, ".txt": table}


def load(path: str | os.PathLike, discount: ArrayLike | None = None) -> MDP:
    """Read and validate a model.

    Args:
        path: an `.npz` from `save`, or one whose arrays are named like the arguments of `MDP`; or
            a `.csv`, `.tsv` or `.txt` table with the columns `state`, `action`, `next_state`,
            `probability`, `reward` and optionally `done`.
        discount: replaces the file's. A table has none, so it needs this.
    """
    path = Path(path).expanduser()
    reader = _format(path)
    try:
        return reader.read(path, discount)
    except ValueError as error:
        error.args = (f"{path}: {error}",)
        raise


def save(path: str | os.PathLike, mdp: MDP, *, overwrite: bool = False) -> None:
    """Write a model, in the format that the suffix names. The file appears whole or not at all.

    An `.npz` holds any tabular model or batch. A table holds one model's outcomes and names.

    Raises:
        FileExistsError: if the file exists and `overwrite` is not set.
    """
    model, path = arrays_of(mdp), Path(path).expanduser()
    writer = _format(path)
    refuse_sharded(mdp, "save", "Save the model before it is sharded.")
    if isinstance(model.kernel, Operator):
        raise ValueError(
            "an Operator is a function, which a file cannot hold: keep the code that builds it"
        )
    if not np.all(model.valid):
        raise ValueError("the model has invalid values. Build it outside jit to see which.")
    write_file(path, lambda draft: writer.write(draft, mdp), overwrite)


def _format(path: Path) -> ModuleType:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(
            f"{path}: the name of a model file must end in one of {', '.join(FORMATS)}. "
            "Save a workbook as CSV UTF-8."
        )
    return FORMATS[path.suffix.lower()]
