"""The sweeps and models in tests/data that release 0.1 (commit cbde7c2) wrote.

Running this file with that release on the path writes them again.
"""

import shutil
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
from scipy import sparse

import softdp

DATA = Path(__file__).parents[1] / "data"
ARCHIVE = "stores_v1.tar.xz"
ALPHAS = [0.0, 0.5, 1, 2]


def forest(fire=0.1, discount=0.9, wait=4.0, cut=2.0, **options):
    """Three ages of a forest, which one may leave to grow or cut."""
    rows = np.zeros((3, 2, 3))
    rows[:, :, 0] = fire, 1
    rows[range(3), 0, [1, 2, 2]] = 1 - fire
    return softdp.MDP(rows, np.array([[0, 0], [0, 1], [wait, cut]]), discount, **options)


def ring(stay=0.5, shift=1):
    def expect(stay, v):
        return (stay * v + (1 - stay) * v[(np.arange(3) + shift) % 3])[:, None]

    return softdp.MDP(softdp.Operator(expect, stay), [[1.0], [0], [0]], 0.9)


def pit():
    """Two states worth 18 and 20, beside an unreachable one that is worth −1e12."""
    rows = np.zeros((3, 2, 3))
    rows[:2, 0, 0] = rows[:2, 1, 1] = rows[2, :, 2] = 1
    return softdp.MDP(rows, np.array([[1, 0], [0, 2], [-1e11, -1e11]]), 0.9)


def timed(horizon=3, final_value=(0.0, 1, 5)):
    return forest(discount=1.0, horizon=horizon, final_value=np.array(final_value))


def ragged():
    rows = sparse.lil_array(sparse.eye_array(300, k=1))
    rows[-1] = 1 / 300
    return softdp.from_arrays([rows.tocsr()], np.arange(300.0), 0.9, layout="ass")


def sweep(name, store, **changes):
    """Run one of the stored sweeps. Call it in float32 for the one of that name."""
    function = {"model": forest, "fire": [0.1, 0.2]}
    arguments = {
        "whole": lambda: function,
        "half": lambda: function,  # lacks both chunks of the second model
        "none": lambda: function,  # lacks every chunk
        "failed": lambda: function | {"max_iter": 1},
        "float32": lambda: {"model": forest(), "discount": [0.5, 0.9], "fields": ["q", "policy"]},
        "horizon": lambda: {"model": timed()},
        "operator": lambda: {"model": ring()},
        "zeros": lambda: {"model": forest, "alpha": [0.0, 0], "fire": [0]},
        "pit": lambda: {"model": pit(), "alpha": [0.0, 1e-3]},
    }[name]()
    return softdp.sweep(store=store, **({"alpha": ALPHAS, "chunk": 2} | arguments | changes))


def _write(folder):
    names = "whole half none failed float32 horizon operator zeros pit"
    for name in names.split():
        with jax.enable_x64(name != "float32"), warnings.catch_warnings(action="ignore"):
            sweep(name, folder / name)
    for lost in (*folder.glob("half/*/c/*/1"), *folder.glob("none/*/c/*/*")):
        shutil.rmtree(lost) if lost.is_dir() else lost.unlink()
    shutil.move(shutil.make_archive(folder.parent / "stores", "xztar", folder), DATA / ARCHIVE)
    with jax.enable_x64(True):
        softdp.save(DATA / "ragged_v1.npz", ragged(), overwrite=True)
    with jax.enable_x64(False):
        softdp.save(DATA / "float32_v1.npz", forest(discount=0.9999), overwrite=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _write(Path(scratch, "stores"))
