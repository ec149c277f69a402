"""Rust's (1987) bus engine replacement model, estimated by maximum likelihood.

    python examples/bus_engines.py           # on simulated data
    python examples/bus_engines.py FOLDER    # on Rust's data

FOLDER holds `rust1987_choices.csv` (group, state, keep, replace) and `rust1987_increments.csv`
(group, increment, count), tallied from github.com/OpenSourceEconomics/zurcher-data. Table IX of
the paper gives RC = 10.0750 and θ11 = 2.2930 for group 4.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import softdp
from softdp import irl, problems

BINS = 90  # of 5,000 miles


def rewards(params):
    maintenance = 0.001 * params["θ11"] * jnp.arange(BINS)
    return -jnp.stack([maintenance, jnp.full(BINS, params["RC"])], axis=1)


def read(folder, groups):
    """Counts of choices by mileage, and the distribution of the monthly mileage."""

    def tally(name, key, columns):
        table = pd.read_csv(folder / f"rust1987_{name}.csv")
        return table[table["group"].isin(groups)].groupby(key)[columns].sum()

    choices = tally("choices", "state", ["keep", "replace"]).reindex(range(BINS), fill_value=0)
    increments = tally("increments", "increment", "count").to_numpy()
    return choices.to_numpy(), increments / increments.sum()


def invent(buses, discount):
    """The same, simulated from RC = 10 and θ11 = 2.3."""
    increments = np.array([0.39, 0.6, 0.01])
    truth = problems.replacement(BINS, discount, cost=10.0, wear=0.001 * 2.3 * BINS)
    policy = softdp.solve(truth, 1.0).policy
    months = softdp.simulate(jax.random.key(0), truth, policy, 200, episodes=buses)
    return irl.counts(truth, months), increments


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--groups", nargs="+", type=int, default=[4])
    parser.add_argument("--discount", type=float, default=0.9999)
    parser.add_argument("--buses", type=int, default=500, help="to simulate, without a folder")
    args = parser.parse_args(argv)
    choices, increments = (
        read(args.folder, args.groups) if args.folder else invent(args.buses, args.discount)
    )
    mdp = problems.replacement(BINS, args.discount, increments=increments)
    fit = irl.fit(mdp, rewards, {"RC": 5.0, "θ11": 1.0}, choices)

    # Standard errors from the outer product of the scores, as in the paper.
    def log_policy(params):
        return softdp.solve(mdp.replace(rewards=rewards(params)), 1.0).log_policy

    scores = np.stack(list(jax.jacfwd(log_policy)(fit.params).values()))
    errors = np.diag(np.linalg.inv(np.einsum("sa,isa,jsa->ij", choices, scores, scores))) ** 0.5
    for (name, estimate), error in zip(fit.params.items(), errors, strict=True):
        print(f"{name} = {estimate:.4f} ({error:.3f})")
    print(f"choice log-likelihood {fit.log_likelihood:.3f}, from {choices.sum():.0f} choices")
    print(f"{'converged' if fit.converged else 'NOT converged'} after {fit.steps} steps")
    return fit, errors


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
