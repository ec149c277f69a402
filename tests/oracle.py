"""Independent answers in NumPy, and small models. Nothing here calls a softdp solver."""

from typing import NamedTuple

import numpy as np

import softdp


class Model(NamedTuple):
    """Dense float64 arrays. A row that sums to less than one ends the episode."""

    P: np.ndarray
    r: np.ndarray
    gamma: float
    w: np.ndarray | float = 1.0

    def mdp(self, form="dense", **options):
        exits = 1 - self.P.sum(-1)
        if np.abs(exits).max() > 1e-9:
            options["exit_prob"] = exits
        if np.ndim(self.w):
            options["action_weights"] = self.w
        return softdp.MDP(FORMS[form](self.P), self.r, self.gamma, **options)

    def q(self, value):
        return self.r + self.gamma * self.P @ value

    def greedy(self, q, alpha):
        if alpha == 0:
            return np.eye(q.shape[1])[q.argmax(1)]
        odds = self.w * np.exp((q - q.max(1, keepdims=True)) / alpha)
        return odds / odds.sum(1, keepdims=True)

    def evaluate(self, policy, alpha=0.0):
        """Solved in float64, and refined with residuals in extended precision."""
        taken = policy > 0
        policy = policy.astype(np.longdouble)
        policy /= policy.sum(1, keepdims=True)
        logs = np.log(np.where(taken, policy / self.w, 1))
        paid = (policy * (np.where(taken, self.r, 0) - alpha * logs)).sum(1)
        P = self.P.astype(np.longdouble)
        mass = P.sum(-1, keepdims=True)
        P /= np.where(np.abs(mass - 1) < 1e-9, mass, 1)
        system = np.eye(len(paid)) - self.gamma * (policy[..., None] * P).sum(1)
        value = np.zeros_like(paid)
        for _ in range(3):
            value += np.linalg.solve(system.astype(float), (paid - system @ value).astype(float))
        return value.astype(float)

    def optimal(self, alpha=0.0):
        value = np.zeros(len(self.r))
        for _ in range(500):
            value, before = self.evaluate(self.greedy(self.q(value), alpha), alpha), value
            if np.abs(value - before).max() <= 1e-12 * np.abs(value).max():
                return self.evaluate(self.greedy(self.q(value), alpha), alpha)
        raise AssertionError("the oracle did not settle")

    def occupancy(self, policy, start):
        chain = (policy[..., None] * self.P).sum(1)
        return np.linalg.solve(np.eye(len(start)) - self.gamma * chain.T, start)[:, None] * policy


def listed(P, width=None):
    """The non-zeros of a dense array as a Sparse table."""
    width = width or max(3, int((P > 0).sum(-1).max()))
    successors = np.argsort(P <= 0, axis=-1, kind="stable")[..., :width]
    return softdp.Sparse(successors, np.take_along_axis(P, successors, -1))


def _multiply(P, value):
    return P @ value


FORMS = {
    "dense": lambda P: P,
    "sparse": listed,
    "operator": lambda P: softdp.Operator(_multiply, P),
}


def random_model(seed, states=6, actions=3, gamma=0.9, extras=False):
    """Three successors a pair. `extras` adds exits, forbidden actions and action weights."""
    rng = np.random.default_rng(seed)
    P = np.zeros((states, actions, states))
    for pair in np.ndindex(states, actions):
        np.add.at(P[pair], rng.integers(states, size=3), rng.dirichlet(np.ones(3)))
    r = rng.normal(size=(states, actions))
    if not extras:
        return Model(P, r, gamma)
    ends = rng.random(r.shape) * (rng.random(r.shape) < 0.2)
    ends[0, 0] = 0.5
    r[:, 1:][rng.random((states, actions - 1)) < 0.3] = -np.inf
    return Model(P * (1 - ends[..., None]), r, gamma, rng.uniform(0.1, 2, r.shape))


def deterministic(successors, rewards, gamma):
    return Model(np.eye(len(successors))[np.asarray(successors)], np.asarray(rewards, float), gamma)


def goto(gamma=0.9, rewards=((1, 0), (0, 2))):
    """Two states; action a leads to state a."""
    return deterministic([[0, 1], [0, 1]], rewards, gamma)


def ring(rewards, gamma):
    size = len(rewards)
    return deterministic((np.arange(size)[:, None] + 1) % size, np.c_[rewards], gamma)


def from_mdp(mdp):
    """The arrays of a Sparse model, with terminal states left without a choice."""
    table = mdp.transitions
    P = np.zeros((*table.probs.shape[:2], mdp.num_states))
    s, a, _ = np.indices(table.probs.shape)
    np.add.at(P, (s, a, np.asarray(table.next_states)), np.asarray(table.probs))
    r = np.array(mdp.rewards)
    r[np.asarray(mdp.terminal), 1:] = -np.inf
    return Model(P, r, float(mdp.discount))


def assert_certified(solution, truth):
    """Converged, and the bound covers the true error."""
    error = np.abs(np.asarray(solution.value, float) - truth).max(-1)
    assert np.all(solution.converged), solution.status
    assert np.all(error <= np.asarray(solution.error_bound)), (error, solution.error_bound)
    return error


def by_state(model, alpha, policy=None):
    """Values, own scales, Q and policy, each state accurate to its own scale.

    Elimination without pivoting, in extended precision, never mixes in a state that is not reached.
    Without a policy, this is policy iteration.
    """
    P, r = model.P.astype(np.longdouble), model.r.astype(np.longdouble)
    mass = P.sum(-1, keepdims=True)
    P *= np.longdouble(model.gamma) / np.where(np.abs(mass - 1) < 1e-9, mass, 1)
    value, states = np.zeros(len(r), r.dtype), np.arange(len(r))
    smallest = np.abs(r[r != 0]).min()
    for _ in range(200):
        q = r + P @ value
        if policy is not None:
            taken = policy / policy.astype(r.dtype).sum(1, keepdims=True)
            logs = np.log(np.where(taken > 0, taken, 1))
        elif alpha == 0:
            taken, logs = np.eye(r.shape[1])[q.argmax(1)], 0
        else:
            logs = np.maximum((q - q.max(1, keepdims=True)) / alpha, -1e5)
            others = np.exp(logs)
            others[states, q.argmax(1)] = 0
            logs -= np.log1p(others.sum(1, keepdims=True))
            taken = np.exp(logs)
        paid = np.where(taken > 0, r, 0)
        sides = [(taken * (x - alpha * logs)).sum(1) for x in (paid, np.abs(paid))]
        rows = np.c_[np.eye(len(r)) - (taken[..., None] * P).sum(1), *sides]
        for k in states:
            rows[k] /= rows[k, k]
            below = (rows[:, k] != 0) & (states != k)
            rows[below] -= rows[below, k, None] * rows[k]
        value, scale, before = rows[:, -2], np.maximum(rows[:, -1], smallest), value
        if np.all(np.abs(value - before) <= 1e-13 * scale):
            return tuple(np.asarray(x, float) for x in (value, scale, r + P @ value, taken))
    raise AssertionError("the oracle did not settle")


def wide_model(seed, states, gamma, exits=False):
    """Groups of states whose rewards span 30 orders of magnitude.

    The first action stays in its group or moves to a smaller one. The others may lead anywhere
    that is not hugely better, so the optimal policy meets some large values and avoids others.
    """
    rng = np.random.default_rng(seed)
    groups = np.sort(np.r_[np.arange(6), rng.integers(6, size=states - 6)])
    sizes = 10.0 ** np.sort(np.r_[-15, 15, rng.uniform(-15, 15, 4)])
    bad = rng.random(6) < 0.6
    r = sizes[groups, None] * np.where(
        bad[groups, None], -rng.uniform(0.1, 1, (states, 3)), rng.normal(size=(states, 3))
    )
    if gamma == 1:
        r, bad = -np.abs(r), bad | True
    P = np.zeros((states, 3, states))
    for s, a in np.ndindex(states, 3):
        options = groups == groups[s]
        if rng.random() < 0.3:
            options = (groups <= groups[s]) | (bad[groups] & (a > 0))
        successors = rng.choice(np.flatnonzero(options), 3)
        np.add.at(P[s, a], successors, rng.dirichlet(np.ones(3)))
    if exits:
        ends = rng.random(r.shape) * (rng.random(r.shape) < 0.2)
        ends[:, 0] = np.maximum(ends[:, 0], 0.02 * (gamma == 1))
        P *= 1 - ends[..., None]
    order = rng.permutation(states)
    return Model(P[order][..., order], r[order], gamma)
