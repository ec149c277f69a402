"""The sweeps in tests/data that release 0.2 wrote.

Running this file with that release on the path writes them again.
"""

import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
from release_0_1 import DATA, forest

import softdp

ARCHIVE = "stores_v2.tar.xz"
NAMES = "plain", "cancelling", "prize", "gamble", "prior"


def cancelling():
    """The first state collects 1 and then loses it, so its value is mere rounding."""
    rows = np.eye(3)[[1, 2, 2], None].repeat(2, 1)
    return softdp.MDP(rows, np.array([[1, -9], [-1 / 0.9 - 0.9, -9], [0.1, -9]]), 0.9)


def gamble(stake=10.0):
    """A fair bet or a fee, each of which leads to a state that pays nothing."""
    rows, rewards = np.zeros((2, 3, 3)), np.zeros((2, 3, 3))
    rows[0, :, 1:], rows[1, :, 1] = 0.5, 1
    rewards[0, 0, 1:], rewards[1, 0] = (stake, -stake), -1
    return softdp.from_arrays(rows, rewards, 0.9, layout="ass")


def prior():
    """The weights sum to 1 only in float32, in a state that is never left."""
    rows, rewards = np.eye(2)[[1, 1], None].repeat(3, 1), np.array([[-1.0, -2, -3], [0, 0, 0]])
    return softdp.MDP(rows, rewards, 1.0, action_weights=np.float32([0.1, 0.2, 0.7]))


def prize():
    return softdp.problems.gridworld(["." * 300 + "G"], 0.9, step_reward=0, rewards={"G": 1})


def sweep(name, store, **changes):
    """Run one of the stored sweeps. Each store lacks its last chunk."""
    arguments = {
        "plain": lambda: {"model": forest, "fire": [0.1, 0.2], "alpha": [0.0, 1]},
        "cancelling": lambda: {"model": cancelling(), "alpha": [0.0, 1e-3, 1, 2]},
        "prize": lambda: {"model": prize(), "alpha": [0.0, 0], "chunk": 1},
        "gamble": lambda: {"model": gamble(), "alpha": 0, "risk": [0.0, 1, 2], "chunk": 1},
        "prior": lambda: {"model": prior(), "alpha": [1.0, 2], "chunk": 1},
    }[name]()
    return softdp.sweep(store=store, **({"chunk": 2} | arguments | changes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, jax.enable_x64(True):
        folder = Path(scratch, "stores")
        for name in NAMES:
            sweep(name, folder / name)
            max(x for x in (folder / name).glob("status/c/**/*") if x.is_file()).unlink()
        shutil.move(shutil.make_archive(str(folder), "xztar", folder), DATA / ARCHIVE)
