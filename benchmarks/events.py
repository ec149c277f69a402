"""`from_events` with events that end the episode, against a table that is put together by hand."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

import softdp
from benchmarks.harness import Row, measure

# A hand is its sum with aces as 1, whether it has an ace, and the dealer's open card less 1.
HANDS = softdp.TupleSpace(22, 2, 10)
CARDS = np.array([1] * 9 + [4]) / 13
BLACKJACK_VALUE = -0.04656  # with an infinite deck, and no bonus for a natural


def dealer_scores() -> np.ndarray:
    """`[10, 10]`: given the open card, the chances of 17 to 21, of going bust, and four zeros."""

    @functools.cache
    def finish(total: int, ace: bool) -> np.ndarray:
        score = total + 10 * (ace and total <= 11)
        if score >= 17:
            return np.eye(10)[min(score, 22) - 17]
        return sum(p * finish(total + i + 1, ace or i == 0) for i, p in enumerate(CARDS))

    return np.stack([finish(card, card == 1) for card in range(1, 11)])


def first_hands() -> np.ndarray:
    """The distribution of the player's two cards and the dealer's one."""
    first, second, shown = np.indices((10, 10, 10)).reshape(3, -1)
    hands = HANDS.encode(first + second + 2, (first == 0) | (second == 0), shown)
    return np.bincount(hands, CARDS[first] * CARDS[second] * CARDS[shown], HANDS.size)


def blackjack(dealer: jax.Array, state: jax.Array, hit: jax.Array, event: jax.Array) -> tuple:
    """The event is the next card after a hit, and otherwise the dealer's final score."""
    total, ace, shown = HANDS.decode(state)
    score = total + 10 * ace * (total <= 11)
    bust = total + event + 1 > 21
    reward = jnp.where(hit, -1 * bust, jnp.where(event > 4, 1, jnp.sign(score - 17 - event)))
    prob = jnp.where(hit, jnp.asarray(CARDS)[event], dealer[shown, event])
    return (
        HANDS.encode(total + event + 1, ace | (event == 0), shown),
        reward,
        prob,
        bust | (hit == 0),
    )


def gamble(goal: jax.Array, wealth: jax.Array, stake: jax.Array, event: jax.Array) -> tuple:
    """A fair game of 16 outcomes, which ends in ruin or at the goal."""
    after = wealth + (stake + 1) * (2 * event - 15)
    return after, 1.0 * (after >= goal), 1 / 16, (after < 0) | (after >= goal)


def by_hand(step: Callable, sizes: tuple[int, int, int], discount: float) -> Callable:
    """Evaluate every event in one compiled call, and let SciPy merge the repeated successors."""
    states, actions, events = sizes
    evaluate = jax.jit(
        lambda params: jax.vmap(step, (None, 0, 0, 0))(
            params, *jnp.indices(sizes, np.int32).reshape(3, -1)
        )
    )

    def build(params: object) -> softdp.MDP:
        successor, reward, prob, done = (np.asarray(x) for x in evaluate(params))
        rewards, exits = ((prob * x).reshape(sizes).sum(-1) for x in (reward, done))
        bounds = np.arange(states * actions + 1) * events
        entries = np.where(done, 0, prob), np.where(done, 0, successor), bounds
        rows = sparse.csr_array(entries, shape=(states * actions, states))
        rows.sum_duplicates()
        rows.eliminate_zeros()
        return softdp.from_arrays(rows, rewards, discount, layout="sas", exit_prob=exits)

    return build


def row(name: str, step: Callable, sizes: tuple[int, int, int], params: object) -> Row:
    build = by_hand(step, sizes, 1.0)
    ours = measure(lambda: softdp.from_events(step, *sizes, 1.0, params=params), repeats=25)
    peer = measure(lambda: build(params), repeats=25)
    value = np.cos(np.arange(sizes[0]))
    error = abs(softdp.q_values(ours.result, value) - softdp.q_values(peer.result, value)).max()
    work = f"from_events with done, {name}"
    return Row(work, ours.best, float(error), 1e-12, "JAX and SciPy", peer.best, 1)


def suite(scale: str) -> Iterator[Row]:
    yield row("Blackjack", blackjack, (HANDS.size, 2, 10), dealer_scores())
    goal = 100 if scale == "tiny" else 200_000
    yield row(f"a gambler with {goal:,} states", gamble, (goal, 4, 16), goal)
