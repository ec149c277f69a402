"""Where most rewards are 0, every state still gets its own digits, as plain iteration gives it."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import Model, deterministic, listed
from scipy import special

import softdp
from softdp import problems

PROMISE = {"float64": 1e-9, "float32": 1e-4}
MODELS, ACTIONS, WIDTH = 12, 3, 2


def corridor(length, discount=0.9):
    return problems.gridworld(["." * length + "G"], discount, step_reward=0, rewards={"G": 1})


@pytest.mark.parametrize("method", ["auto", "value_iteration", "policy_iteration"])
def test_a_far_prize(method, precision):
    """With the second discount, the farthest value is just above underflow."""
    for discount in (0.9, (2 * np.finfo(precision).tiny.item()) ** (1 / 299)):
        solution = softdp.solve(corridor(300, discount), method=method)
        assert (solution.action[:-1] == 1).all() and (solution.policy[:-1, 1] == 1).all()
        truth = discount ** np.arange(299.0, -1, -1)
        assert_allclose(solution.value[:-1], truth, rtol=PROMISE[precision])


def test_a_far_prize_in_every_interface(float32):
    mdp, right, steps = corridor(300), np.ones(301, int), np.arange(299.0, -1, -1)
    assert_allclose(softdp.evaluate(mdp, right).value[:-1], 0.9**steps, rtol=1e-4)
    discounts = np.linspace(0.8, 0.95, 64)  # enough lanes to be continued
    swept = softdp.sweep(mdp, alpha=0, discount=discounts)["value"][:, :-1]
    assert_allclose(swept, discounts[:, None] ** steps, rtol=1e-4)
    start = mdp.replace(initial=np.eye(301)[0])
    assert_allclose(softdp.occupancy(start, right)[299, 1], 0.9**299, rtol=1e-4)
    slope = jax.jit(jax.grad(lambda r: softdp.solve(mdp.replace(rewards=r)).value[0]))(mdp.rewards)
    assert_allclose(slope[299, 1], 0.9**299, rtol=1e-4)


def sparse_model(seed, states, discount):
    """Moves are short, so values fade far from the few rewards, which differ by up to 10³⁰."""
    rng, shape = np.random.default_rng(seed), (states, ACTIONS, WIDTH)
    successors = np.clip(
        np.arange(states)[:, None, None] + rng.integers(-2, 3, shape), 0, states - 1
    )
    probs = rng.dirichlet(np.ones(WIDTH) / 2, shape[:2]) * 0.98 + 0.01
    probs[rng.random(shape[:2]) < 0.5] = np.eye(WIDTH)[0]
    P = (probs[..., None] * np.eye(states)[successors]).sum(2)
    r, paying = np.zeros(shape[:2]), rng.choice(states, 5, replace=False)
    sizes = 10.0 ** np.r_[0, -30, rng.uniform(-30, 0, 3)] * 10.0 ** rng.choice([0, 15])
    r[paying] = (
        sizes[:, None] * rng.choice([-1, 1], (5, 1), p=[0.6, 0.4]) * rng.random((5, ACTIONS))
    )
    ends = (rng.random(shape[:2]) < 0.05) * (seed % 2) * rng.choice([0.5, 1], shape[:2])
    ends = np.maximum(ends, 0.25 * (discount == 1))
    return Model(P * (1 - ends[..., None]), r, discount)


def plain_iteration(models, dtype, steps, alpha=0.0, risk=0.0, tsallis=False, policy=None):
    """The values and Q of textbook backups in this dtype, and each state's own scale."""
    P, r, discount = (np.array([model[i] for model in models]) for i in range(3))
    table = listed(np.concatenate([P, np.round(1 - P.sum(-1, keepdims=True), 12)], -1))
    probs, r, discount = (x.astype(dtype) for x in (table.probs, r, discount[:, None, None]))
    lanes = np.arange(len(P))[:, None, None, None]
    value = scale = np.zeros(r.shape[:2], dtype)
    for _ in range(steps):
        ahead, sizes = (
            np.pad(x, [(0, 0), (0, 1)])[lanes, table.next_states] for x in (value, scale)
        )
        worth, weights = (probs * ahead).sum(-1), probs
        if risk:
            exponents = np.where(probs > 0, -risk * ahead, -np.inf)
            log_mass = special.logsumexp(exponents, -1, probs)
            series = np.log1p((probs * np.expm1(exponents.clip(max=50))).sum(-1).clip(-0.9))
            worth = np.where(abs(log_mass) < 0.5, series, log_mass) / -risk
            weights = probs * np.exp(exponents - log_mass[..., None])
            weights = np.maximum(weights, probs * (abs(risk * ahead) < 1))
        q = r + discount * worth
        best = q.max(-1, keepdims=True)
        taken, bonus = (np.arange(ACTIONS) == q.argmax(-1)[..., None]).astype(dtype), 0
        if policy is not None:
            taken = policy.astype(dtype)
        elif alpha and tsallis:
            z = np.maximum((q - best) / alpha, -2)
            level = ((np.sort(z)[..., ::-1].cumsum(-1) - 1) / np.arange(1, 4, dtype=dtype)).max(-1)
            taken = np.maximum(z - level[..., None], 0)
            bonus = (taken * (1 - taken)).sum(-1) / 2
        elif alpha:
            logs = np.maximum((q - best) / alpha, -1e4)
            logs -= np.log1p((np.exp(logs) * (1 - taken)).sum(-1, keepdims=True))
            taken, bonus = np.exp(logs), -(np.exp(logs) * logs).sum(-1)
        value = (taken * q).sum(-1) + alpha * bonus
        scale = (taken * (abs(r) + discount * (weights * sizes).sum(-1))).sum(-1) + alpha * bonus
        scale = np.maximum(scale, abs(value))
    return value, q, scale


OBJECTIVES = {
    "hard": {},
    "soft": {"alpha": 1e-20},
    "tsallis": {"alpha": 1e-20, "tsallis": True},
    "averse": {"risk": 3.0},
    "seeking": {"risk": -1e12},
    "policy": {},
    "undiscounted": {},
    "horizon": {},
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", OBJECTIVES)
def test_no_value_or_action_is_worse_than_plain_iteration(name, precision, states=60, first=0):
    objective, steps = OBJECTIVES[name], 40 if name == "horizon" else 1500
    discounts = [1.0] if name == "undiscounted" else [0.1, 0.5, 0.8]
    seeds = range(first, first + MODELS)
    models = [sparse_model(seed, states, discounts[seed % len(discounts)]) for seed in seeds]
    P, r, discount = (np.array([model[i] for model in models]) for i in range(3))
    horizon = steps if name == "horizon" else None
    mdp = softdp.MDP(listed(P), r, discount, exit_prob=(1 - P.sum(-1)).round(12), horizon=horizon)
    if name == "policy":
        objective = {"policy": np.random.default_rng(0).dirichlet(np.ones(ACTIONS), r.shape[:2])}
        result = softdp.evaluate(mdp, objective["policy"])
    else:
        regulariser = softdp.Tsallis() if name == "tsallis" else softdp.Shannon()
        options = {"regulariser": regulariser, "risk": objective.get("risk", 0.0)}
        result = softdp.solve(mdp, objective.get("alpha", 0.0), **options)
    truth, q, scale = plain_iteration(models, np.longdouble, steps, **objective)
    plain = plain_iteration(models, precision, steps, **objective)[0]
    now = (slice(None), 0) if horizon else slice(None)
    allowed = PROMISE[precision] * scale + np.finfo(precision).tiny * 4
    error = abs(np.asarray(result.value)[now] - truth)
    faint = scale < np.finfo(precision).tiny / PROMISE[precision]
    assert np.all(error <= allowed + faint * abs(plain - truth))
    assert np.all(error.max(1) <= np.asarray(result.error_bound))
    if name != "policy":
        taken = np.take_along_axis(q, np.asarray(result.action)[now][..., None], -1)[..., 0]
        assert np.all(q.max(-1) - taken <= allowed)


def test_a_huge_penalty_never_ties_in_a_later_pass(float32):
    model = deterministic([[0, 0], [1, 1]], [[-1e36, 0], [1, 1]], 0.9)
    assert softdp.solve(model.mdp()).policy[0].tolist() == [0, 1]


def test_ties_are_judged_by_the_rounding_of_their_own_q(float32):
    close = deterministic(
        [[1, 2], [1, 1], [2, 2], [3, 3]], [[0, 0], [1, 1], [1.00001] * 2, [100] * 2], 0.5
    )
    assert softdp.solve(close.mdp()).policy[0].tolist() == [0, 1]
    field = problems.gridworld(
        ["." * 12] * 11 + ["." * 11 + "G"], 0.9, step_reward=0, rewards={"G": 1}
    )
    policy = np.asarray(softdp.solve(field).policy).reshape(12, 12, 4)
    assert np.all(policy[:-1, :-1] == [0, 0.5, 0.5, 0])
