"""`load` and `save` keep models as `.npz` arrays or as tables of outcomes."""

import contextlib
import os
from collections.abc import Iterator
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
    """Read a model from a file, and validate it.

    :doc:`/topics/files` describes both formats.

    Args:
        path: An `.npz` file from `save`, or one whose arrays are named like the arguments of
            `MDP`. Or a `.csv`, `.tsv` or `.txt` table with the columns `state`, `action`,
            `next_state`, `probability` and `reward`, and optionally `done`, `discount` and
            `initial`.
        discount: `[...]`, the discount γ. It replaces the file's, and is required if the file
            has none.

    Returns:
        The `MDP`, with the names of its states and actions if the file has them.

    Raises:
        ValueError: If the file does not hold a valid model. For a table, the message names the
            row and the cause.
        OSError: If the file cannot be read.

    Example:
        >>> import pathlib, softdp
        >>> rows = ["state,action,next_state,probability,reward", "dry,wait,wet,1,0",
        ...         "wet,wait,wet,3/4,1", "wet,wait,dry,1/4,5"]
        >>> _ = pathlib.Path("rain.csv").write_text("\\n".join(rows))
        >>> mdp = softdp.load("rain.csv", discount=0.9)
        >>> print(mdp.state_names, mdp.rewards.tolist())
        ('dry', 'wet') [[0.0], [2.0]]
    """
    path = Path(path).expanduser()
    reader = _format(path)
    with _naming(path):
        return reader.read(path, discount)


def load_with_default(path: Path, discount: float | None, default: float) -> MDP:
    """`load`, with a discount for a table that has none and is given none."""
    if _format(path) is not table:
        return load(path, discount)
    with _naming(path):
        return table.read(path, discount, default)


def save(path: str | os.PathLike, mdp: MDP, *, overwrite: bool = False) -> None:
    """Write a model to a file, which appears whole or not at all.

    Args:
        path: The file, whose suffix chooses the format. An `.npz` file holds any tabular model or
            batch. A `.csv`, `.tsv` or `.txt` table holds one model's outcomes, names, discount and
            start distribution. :doc:`/topics/files` describes both.
        mdp: The model.
        overwrite: Whether to replace a file that exists. It keeps its permissions.

    Raises:
        ValueError: If the format cannot hold the model. No file holds an `Operator` or a sharded
            model, and no table holds one that has kept only the means of its outcomes' rewards.
        FileExistsError: If the file exists and `overwrite` is not set.

    Example:
        >>> import softdp
        >>> softdp.save("forest.csv", softdp.problems.forest(discount=0.95))
        >>> mdp = softdp.load("forest.csv")
        >>> print(mdp.num_states, f"{mdp.discount:.2f}")
        3 0.95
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


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Put the file's name before the message of an error in its content."""
    try:
        yield
    except ValueError as error:
        error.args = (f"{path}: {error}",)
        raise


def _format(path: Path) -> ModuleType:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(
            f"{path}: the name of a model file must end in one of {', '.join(FORMATS)}. "
            "Save a workbook as CSV UTF-8."
        )
    return FORMATS[path.suffix.lower()]
