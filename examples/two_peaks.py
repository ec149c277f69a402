"""A Q with two peaks: a Gaussian policy must choose or straddle, and a mixture need not."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import softdp

FAMILIES = {"Gaussian": softdp.Gaussian(1), "mixture of 2": softdp.GaussianMixture(1, 2)}


def q_fn(u):
    return -((u[0] ** 2 - 1) ** 2) + 0.1 * u[0]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="one temperature")
    parser.add_argument("--out", type=Path, default=Path("out/two_peaks.png"))
    args = parser.parse_args(argv)
    alphas = [0.2] if args.small else [0.05, 0.2, 1.0]

    u = np.linspace(-2.2, 2.2, 441)
    q = np.asarray(q_fn(u[None]))
    figure = Figure(figsize=(3.6 * (1 + len(alphas)), 3.4), layout="constrained")
    first, *panels = figure.subplots(1, 1 + len(alphas))
    first.plot(u, q, color="black")
    first.set(title="Q(u)", xlabel="action u", ylim=(-2.5, 0.4))
    kl = {}
    for alpha, panel in zip(alphas, panels, strict=True):
        odds = np.exp(q / alpha)
        panel.fill_between(u, odds / np.trapezoid(odds, u), color="0.85", label="exp(Q/α)/Z")
        for name, family in FAMILIES.items():
            fit = softdp.project(q_fn, alpha, family, key=jax.random.key(0))
            kl[alpha, name] = float(fit.kl)
            density = jnp.exp(fit.distribution.log_prob(u[:, None]))
            panel.plot(u, density, label=f"{name}, KL {fit.kl:.3f}")
            print(f"alpha {alpha}: {name}, objective {fit.objective:.4f}, KL {fit.kl:.4f}")
        panel.set(title=f"α = {alpha}", xlabel="action u", ylim=(0, 1.35 * panel.get_ylim()[1]))
        panel.legend(loc="upper left", frameon=False)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out, dpi=130)
    print(f"wrote {args.out}")
    return kl


if __name__ == "__main__":
    main()
