"""Recover the cost of each kind of ground in a gridworld from sampled walks, and plot it."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import softdp
from softdp import irl, problems

MAP = """
S..~~~....
...~~~.^^.
.^..~..^^.
.^^.......
.^^..~~~..
.....~~~.G
"""
GROUND = {".": -1.5, "~": -3.0, "^": -2.2}  # grass, water and hills


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=2000)
    parser.add_argument("--out", type=Path, default=Path("out/reward_recovery.png"))
    args = parser.parse_args(argv)

    cells = problems.grid_cells(MAP)
    kinds = np.stack([np.char.replace(cells, "S", ".").ravel() == kind for kind in GROUND], 1)
    world = problems.gridworld(MAP, 0.99, slip=0.1, rewards=dict.fromkeys("~^", 0.0))

    def rewards(costs):
        return jnp.tile((kinds @ costs)[:, None], 4)

    truth = jnp.array(list(GROUND.values()))
    expert = softdp.solve(world.replace(rewards=rewards(truth)), 1.0)
    walks = softdp.simulate(jax.random.key(0), world, expert.policy, 100, episodes=args.episodes)
    fit = irl.fit(world, rewards, -jnp.full(3, 2.0), walks)
    for kind, true, found in zip(GROUND, truth, fit.params, strict=True):
        print(f"{kind}  true {true:.2f}, recovered {found:.2f}")
    print(f"{'converged' if fit.converged else 'NOT converged'} after {fit.steps} steps")

    figure = Figure(figsize=(12, 2.8), layout="constrained")
    panels = {
        "true reward": kinds @ truth,
        "visits per walk": irl.counts(world, walks).sum(1) / args.episodes,
        "recovered reward": kinds @ fit.params,
    }
    for axes, (title, numbers) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        limits = {"vmin": -3.2, "vmax": 0} if "reward" in title else {"cmap": "magma"}
        figure.colorbar(axes.imshow(np.reshape(numbers, cells.shape), **limits), shrink=0.8)
        axes.set(title=title, xticks=[], yticks=[])
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out)
    return truth, fit


if __name__ == "__main__":
    main()
