"""Train a small network to catch a falling ball, and score it by its exact regret."""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import softdp

ROWS, COLUMNS, ACTIONS, HIDDEN, EPISODES, DISCOUNT = 6, 5, 3, 32, 64, 0.99


class State(NamedTuple):
    ball: jax.Array
    paddle: jax.Array
    row: jax.Array


def reset(key):
    return State(jax.random.randint(key, (), 0, COLUMNS), jnp.array(COLUMNS // 2), jnp.array(0))


def step(key, state, action):
    paddle = jnp.clip(state.paddle + action - 1, 0, COLUMNS - 1)
    done = state.row == ROWS - 2
    reward = done * jnp.where(paddle == state.ball, 1.0, -1.0)
    return State(state.ball, paddle, state.row + 1), reward, done


def logits(weights, state):
    seen = jnp.stack([state.ball - state.paddle, state.row - ROWS / 2, 1.0])
    return jnp.tanh(seen @ weights[0]) @ weights[1]


def surrogate(weights, key):
    """One episode's term of the policy gradient. The agent never sees the model."""

    def act(state, luck):
        scores = jax.nn.log_softmax(logits(weights, state))
        action = jnp.argmax(scores + luck)
        state, reward, _ = step(None, state, action)
        return state, (scores[action], reward)

    start, choices = jax.random.split(key)
    luck = jax.random.gumbel(choices, (ROWS - 1, ACTIONS))
    scores, rewards = jax.lax.scan(act, reset(start), luck)[1]
    return -scores.sum() * rewards.sum()


def train(key, rounds):
    """The weights before each round of REINFORCE."""
    first, rest = jax.random.split(key)
    weights = jax.random.normal(first, (3, HIDDEN)), jnp.zeros((HIDDEN, ACTIONS))
    optimiser = optax.adam(0.02)

    def one_round(carry, keys):
        weights, memory = carry
        slope = jax.grad(lambda w: jax.vmap(surrogate, (None, 0))(w, keys).mean())(weights)
        change, memory = optimiser.update(slope, memory)
        return (optax.apply_updates(weights, change), memory), weights

    keys = jax.random.split(rest, (rounds, EPISODES))
    return jax.lax.scan(one_round, (weights, optimiser.init(weights)), keys)[1]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    args = parser.parse_args(argv)
    model = softdp.from_env(reset, step, ACTIONS, DISCOUNT, key=jax.random.key(0))
    print(model)

    history = jax.jit(train, static_argnums=1)(jax.random.key(1), args.rounds)
    best = softdp.solve(model.mdp).value

    @jax.jit
    def regret(done):
        weights = jax.tree.map(lambda x: x[done], history)
        policy = jax.nn.softmax(jax.vmap(logits, (None, 0))(weights, model.states))
        lost = best - softdp.evaluate(model.mdp, policy).value
        # Only the start is sampled. Its five states are equally likely, so their mean is exact.
        return lost.mean(where=model.mdp.initial > 0)

    regrets = []
    for done in range(0, args.rounds, max(args.rounds // 10, 1)):
        regrets.append(float(regret(done)))
        print(f"round {done:4d}: regret {regrets[-1]:.6f}")
    return regrets


if __name__ == "__main__":
    main()
