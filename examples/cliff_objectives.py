"""A sparse policy, a cautious one and one on a budget each cross the same slippery cliff."""

import argparse
from pathlib import Path

import jax
import numpy as np

import softdp

MAP = ["........", "........", "........", "SXXXXXXG"]
CELLS = np.array([list(row) for row in MAP])
FALL = -10.0


def policies() -> tuple[softdp.MDP, dict[str, jax.Array]]:
    """The model, and the three policies by their titles."""
    walk = softdp.problems.gridworld(MAP, 0.99, slip=0.06, step_reward=-0.3, rewards={"X": 0})
    cliff = CELLS.ravel() == "X"
    mdp = walk.replace(terminal_value=FALL * cliff)  # risk is in the next state, not in a reward
    falls = (mdp.transitions.probs * cliff[mdp.transitions.next_states]).sum(-1)
    return mdp, {
        "Tsallis, α = 0.3": softdp.solve(mdp, 0.3, regulariser=softdp.Tsallis()).policy,
        "risk θ = 1": softdp.solve(mdp, risk=1.0).policy,
        "falls at most 3.5% of the time": softdp.solve_constrained(
            mdp, falls[None], [0.035]
        ).policy,
    }


def main(arguments: list[str] | None = None) -> None:
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("cliff_objectives.png"))
    out = parser.parse_args(arguments).out
    mdp, found = policies()
    figure = Figure(figsize=(12, 2.6), layout="constrained")
    figure.suptitle("Where each policy goes, and with which moves")
    rows, columns = np.indices(CELLS.shape)
    for axes, (title, policy) in zip(figure.subplots(1, 3), found.items(), strict=True):
        visits = np.asarray(softdp.occupancy(mdp, policy)).sum(-1).reshape(CELLS.shape)
        axes.imshow(visits, cmap="Blues", vmin=0, vmax=2)
        for chance, (down, right) in zip(policy.T, softdp.problems.MOVES.values(), strict=True):
            size = 0.45 * np.reshape(chance, CELLS.shape) * ~np.isin(CELLS, ["X", "G"])
            axes.quiver(
                columns,
                rows,
                size * right,
                size * down,
                angles="xy",
                scale_units="xy",
                scale=1,
                minlength=0,
            )
        for row, column in np.argwhere(np.isin(CELLS, ["X", "G"])):
            axes.text(column, row, CELLS[row, column], ha="center", va="center")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(out, dpi=110)
    print(f"plot: {out}")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
