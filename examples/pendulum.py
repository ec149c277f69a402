"""Pendulum swing-up at several temperatures, with each policy run in Gymnasium's Pendulum-v1."""

import argparse
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from softdp import continuous

DT, TOP_SPEED, TOP_TORQUE = 0.05, 8.0, 2.0


def dynamics(x, u, noise):
    """The state is the angle from upright and its rate."""
    speed = jnp.clip(x[1] + (15 * jnp.sin(x[0]) + 3 * u[0]) * DT, -TOP_SPEED, TOP_SPEED)
    return jnp.stack([x[0] + speed * DT, speed])


def reward(x, u):
    return -(x[0] ** 2 + 0.1 * x[1] ** 2 + 0.001 * u[0] ** 2)


def pendulum(states, actions, discount=0.99):
    """The model on `states` × `states` grid points."""
    return continuous.discretise(
        dynamics,
        reward,
        discount,
        states=continuous.Grid([-np.pi, -TOP_SPEED], [np.pi, TOP_SPEED], states, [True, False]),
        actions=continuous.Grid(-TOP_TORQUE, TOP_TORQUE, actions),
    )


def returns(solution, episodes):
    """`[temperatures, episodes]` returns of the sampled policies, from equal starts."""
    totals = np.zeros((len(solution.alpha), episodes))
    envs = gymnasium.make_vec("Pendulum-v1", episodes, vectorization_mode="sync")
    for lane, total in enumerate(totals):
        seen, _ = envs.reset(seed=0)
        for key in jax.random.split(jax.random.key(lane), envs.spec.max_episode_steps):
            x = np.stack([np.arctan2(seen[:, 1], seen[:, 0]), seen[:, 2]], -1)
            seen, paid, *_ = envs.step(np.asarray(solution.sample(key, x))[lane])
            total += paid
    envs.close()
    return totals


def draw(solution, means):
    grid, torques = solution.model.states, solution.model.actions.points[:, 0]
    figure = Figure(figsize=(3.7 * len(means), 6), layout="constrained")
    panels = figure.subplots(2, len(means), sharex=True, sharey=True, squeeze=False)
    for lane, (top, bottom) in enumerate(panels.T):
        value = np.asarray(solution.discrete.value[lane]).reshape(grid.shape)
        torque = (np.asarray(solution.discrete.policy[lane]) @ torques).reshape(grid.shape)
        figure.colorbar(top.pcolormesh(*grid.axes, value.T), label="soft value")
        image = bottom.pcolormesh(
            *grid.axes, torque.T, cmap="RdBu_r", vmin=-TOP_TORQUE, vmax=TOP_TORQUE
        )
        figure.colorbar(image, label="mean torque")
        top.set_title(f"α = {solution.alpha[lane]:g}, return {means[lane]:.0f}")
        bottom.set_xlabel("angle from upright")
    for panel in panels[:, 0]:
        panel.set_ylabel("angular speed")
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a coarse grid and few episodes")
    parser.add_argument("--out", type=Path, default=Path("out/pendulum.png"))
    args = parser.parse_args(argv)
    alphas = [0.05, 10.0] if args.small else [0.01, 0.1, 1.0, 10.0]
    states, actions, episodes = (50, 11, 20) if args.small else (101, 41, 100)

    solution = continuous.solve(pendulum(states, actions), alphas, warn=False)
    totals = returns(solution, episodes)
    coarse = np.mean(solution.coarseness > 1, -1)
    for alpha, total, share in zip(alphas, totals, coarse, strict=True):
        print(
            f"alpha {alpha}: mean return {total.mean():.1f} ± {total.std() / episodes**0.5:.1f} "
            f"over {episodes} episodes; the action grid is too coarse in {share:.0%} of states"
        )
    args.out.parent.mkdir(parents=True, exist_ok=True)
    draw(solution, totals.mean(1)).savefig(args.out, dpi=130)
    print(f"wrote {args.out}")
    return dict(zip(alphas, totals.mean(1).tolist(), strict=True))


if __name__ == "__main__":
    main()
