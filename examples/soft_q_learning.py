"""Soft Q-learning in one jitted loop, which measures itself against the exact soft Q*."""

import argparse

import jax
import jax.numpy as jnp

import softdp
from softdp import problems


def learn(key, mdp, alpha, rounds):
    """The largest error of the learned Q after each round of sampled steps."""
    exact = softdp.solve(mdp, alpha).q

    def one_round(q, inputs):
        key, rate = inputs
        behaviour = 0.5 * softdp.soft_policy(q, alpha) + 0.5 / mdp.num_actions
        seen = softdp.simulate(key, mdp, behaviour, 8, episodes=64)
        ahead = jnp.where(seen.done, 0, softdp.soft_value(q[seen.next_states], alpha))
        surprise = seen.rewards + mdp.discount * ahead - q[seen.states, seen.actions]
        tally = jnp.zeros_like(q).at[seen.states, seen.actions]
        q += rate * tally.add(seen.alive * surprise) / jnp.maximum(tally.add(seen.alive * 1.0), 1)
        return q, jnp.abs(q - exact).max()

    rates = 1 / (1 + jnp.arange(rounds) / 30)
    return jax.lax.scan(one_round, jnp.zeros_like(exact), (jax.random.split(key, rounds), rates))[1]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5000)
    parser.add_argument("--alpha", type=float, default=0.2)
    args = parser.parse_args(argv)
    mdp = problems.garnet(jax.random.key(0), 20, 4, 3, 0.9)
    errors = jax.jit(lambda key: learn(key, mdp, args.alpha, args.rounds))(jax.random.key(1))
    for done in range(0, args.rounds, max(args.rounds // 10, 1)):
        print(f"round {done:6d}: max|Q − Q*| = {errors[done]:.4f}")
    return errors


if __name__ == "__main__":
    main()
