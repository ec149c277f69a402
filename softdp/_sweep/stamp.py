"""A store's stamp says whose store it is. It is the attribute `fingerprint` of the group.

xarray replaces the group's attributes when it adds a variable, so the store keeps a copy of them.
"""

import json
from pathlib import Path
from typing import Any

from softdp._sweep.arrays import DAMAGE
from softdp._sweep.grid import FIELDS, TITLES

VERSIONS = (1, 2)
COPY = Path("status", "softdp.attributes")
OWN = ("softdp_store", "softdp_version", "fingerprint", "tol", "regulariser")


def attributes(path: Path) -> dict[str, Any]:
    """The attributes that softdp gave a store.

    A store of release 0.1 or 0.2 has no copy. If it has lost them, its stamp holds only its fields.
    """
    found = [x for x in map(described, (path / COPY, path / "zarr.json")) if "softdp_store" in x]
    if unknown := [x["softdp_store"] for x in found if x["softdp_store"] not in VERSIONS]:
        raise ValueError(f"{path} has store format {unknown[0]}; upgrade softdp to read it")
    if found and "fingerprint" in found[0]:
        return {name: x for name, x in found[0].items() if name in OWN}
    if not ((path / "zarr.json").is_file() and _has_variable(path, "status")):
        raise ValueError(f"{path} is not the store of a sweep, and was left as it is")
    fields = [field for field, names in FIELDS.items() if _has_variable(path, names[0])]
    return {"fingerprint": json.dumps({"choice of fields": " ".join(fields)})}


def stamp_of(path: Path) -> str:
    """The fingerprint of a store as it is written there, with the store's own random number."""
    return attributes(path)["fingerprint"]


def fields_of(stamp: str) -> list[str]:
    return json.loads(stamp)["choice of fields"].split()


def is_lost(stamp: str) -> bool:
    """Whether this only stands in for a stamp that the store has lost."""
    return "grid" not in json.loads(stamp)


def is_whole(path: Path) -> bool:
    """Whether the group's description and the copy of its attributes can both be read."""
    return bool(description(path / "zarr.json")) and "fingerprint" in described(path / COPY)


def require_stamp(path: Path, stamp: str) -> None:
    """Raise unless the folder still holds the store that had this stamp."""
    try:
        same = stamp_of(path) == stamp
    except ValueError:
        same = False
    if not same:
        raise OSError(
            f"{path} was deleted or written anew while it was in use. "
            "To keep a result beyond its store, call .load() on it first."
        )


def description(file: Path) -> dict[str, Any]:
    """The content of a `zarr.json`, or nothing if it is missing or damaged."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (*DAMAGE, NotADirectoryError, IsADirectoryError):
        return {}


def described(file: Path) -> dict[str, Any]:
    """The attributes in such a file."""
    return description(file).get("attributes") or {}


def _has_variable(path: Path, name: str) -> bool:
    """Whether this array was made by a sweep, and not by a user who chose the same name."""
    array = description(path / name / "zarr.json")
    checked = any(codec["name"] == "crc32c" for codec in array.get("codecs", ()))
    return checked and array.get("attributes", {}).get("long_name") == TITLES[name]
