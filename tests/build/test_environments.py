"""Models from JAX environments, against tables built by hand and known optima."""

import functools
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

import softdp
from examples import exact_regret
from softdp._build.environments import explorer, table
from softdp._build.environments.certainty import is_certain

ROOMS = """\
xxxxxxxxxxxxx
x     x     x
x     x     x
x           x
x     x     x
x     x     x
xx xxxx     x
x     xxx xxx
x     x     x
x     x     x
x           x
x     x     x
xxxxxxxxxxxxx"""
FREE = np.array([[c == " " for c in line] for line in ROOMS.splitlines()])
MOVES = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]])
START, GOAL = (4, 1), (8, 9)


def explore(reset, step, actions=2, discount=0.9, **options):
    return softdp.from_env(reset, step, actions, discount, **{"key": random.key(0), **options})


def start_value(model, alpha=0.0):
    return float(model.mdp.initial @ softdp.solve(model.mdp, alpha).value)


class Place(NamedTuple):
    pos: jax.Array
    time: int


class Rooms:
    """Four rooms behind gymnax's interface. It uses its key even when no move can fail."""

    num_actions = 4
    default_params = SimpleNamespace(fail_prob=0.0, max_steps_in_episode=30)

    def reset_env(self, key, params):
        return None, Place(jnp.array(START), 0)

    def step_env(self, key, state, action, params):
        slip, other = random.split(key)
        slipped = random.uniform(slip) < params.fail_prob * 4 / 3
        ahead = state.pos + jnp.array(MOVES)[jnp.where(slipped, random.choice(other, 4), action)]
        pos = jnp.where(jnp.array(FREE)[ahead[0], ahead[1]], ahead, state.pos)
        done = (pos == jnp.array(GOAL)).all()
        return None, Place(pos, state.time + 1), done * 1.0, done, {}


def rooms_by_hand(cells, fail_prob):
    """The transitions and the chance of reaching the goal, with the cells in the given order."""
    cells = [*map(tuple, np.asarray(cells).tolist()), GOAL]
    assert sorted(cells) == list(map(tuple, np.argwhere(FREE).tolist()))
    rows = np.zeros((len(cells) - 1, 4, len(cells)))
    for s, a, taken in np.ndindex(len(rows), 4, 4):
        ahead = tuple(cells[s] + MOVES[taken])
        rows[s, a, cells.index(ahead) if FREE[ahead] else s] += (
            1 - fail_prob if taken == a else fail_prob / 3
        )
    return rows[..., :-1], rows[..., -1]


def check_rooms(model, fail_prob):
    rows, goal = rooms_by_hand(model.states.pos, fail_prob)
    found = jax.vmap(lambda v: softdp.q_values(model.mdp, v))(jnp.eye(len(rows)))
    found = np.moveaxis(found - model.mdp.rewards, 0, -1) / 0.9
    slack = 5 * 0.5 / model.samples**0.5 if fail_prob else 1e-6
    np.testing.assert_allclose(found, rows, atol=slack)
    np.testing.assert_allclose(model.mdp.rewards, goal, atol=slack)
    np.testing.assert_allclose(model.mdp.exit_prob, goal, atol=slack)
    assert model.exact == (fail_prob == 0) and model.exact_start
    assert tuple(model.states.pos[model.mdp.initial.argmax()]) == START
    return rows, goal


@pytest.fixture(scope="module")
def rooms():
    return softdp.from_gymnax(Rooms(), None, 0.9)


@pytest.fixture
def gymnax():
    import gymnax  # here, so that the other tests run on a machine without it

    return gymnax


def test_four_rooms_is_the_table_built_by_hand(rooms):
    check_rooms(rooms, 0)
    assert "steps exact, start exact" in repr(rooms)


def test_slippery_rooms_are_sampled():
    model = softdp.from_gymnax(Rooms(), SimpleNamespace(fail_prob=1 / 3), 0.9, samples=256)
    check_rooms(model, 1 / 3)
    assert "steps sampled 256 times" in repr(model)


def test_index_ignores_the_clock_and_works_under_transformations(rooms):
    later = rooms.states._replace(time=rooms.states.time + 77)
    np.testing.assert_array_equal(jax.jit(jax.vmap(rooms.index))(later), np.arange(103))
    assert jax.jit(lambda model, state: model.index(state))(rooms, Place(jnp.array(START), 5)) == 0
    cells = np.array([START, (0, 0), GOAL, (4.5, 1), (4 + 2**32, 1)])
    np.testing.assert_array_equal(rooms.index(Place(cells, np.zeros(5))), [0, -1, -1, -1, -1])
    with pytest.raises(ValueError, match=r"state.pos must have shape \(2,\)"):
        rooms.index(Place(np.zeros(3), 0))
    with pytest.raises(ValueError, match="state must be like"):
        rooms.index(np.zeros(2))


class Late:
    """Pays the action on its third step, and never ends by itself."""

    num_actions = 2
    default_params = SimpleNamespace(max_steps_in_episode=5)

    def __init__(self, timed):
        self.timed = timed

    def reset_env(self, key, params):
        return None, {"time": 0}

    def step_env(self, key, state, action, params):
        due = state["time"] == 2 if self.timed else 1
        return None, {"time": state["time"] + 1}, action * due, False, {}


def test_a_clock_is_kept_only_if_it_matters():
    timed = softdp.from_gymnax(Late(True), None, 0.9)
    np.testing.assert_array_equal(timed.mdp.rewards[:, 1], [0, 0, 1, 0, 0])
    np.testing.assert_array_equal(timed.mdp.exit_prob[:, 0], [0, 0, 0, 0, 1])
    assert not timed.mdp.terminal.any()
    kept = softdp.from_gymnax(Late(False), None, 0.9, identify=lambda state: state, max_states=9)
    np.testing.assert_array_equal(kept.mdp.exit_prob, timed.mdp.exit_prob)
    steady = softdp.from_gymnax(Late(False), None, 0.9, time_limit=True)
    assert (steady.mdp.num_states, steady.mdp.horizon) == (1, 5)


class Cut:
    """Walks around a ring of three cells, and applies the time limit in its own step."""

    num_actions = 1

    def __init__(self, ends, pays=lambda done: 1.0):
        self.ends, self.pays = ends, pays

    def reset_env(self, key, params):
        return None, {"cell": 0, "over": False, "time": 0}

    def step_env(self, key, state, action, params):
        done = self.ends(state["time"], params.max_steps_in_episode)
        after = {"cell": (state["cell"] + 1) % 3, "over": done, "time": state["time"] + 1}
        return None, after, self.pays(done), done, {}


def at_the_limit(time, limit):
    return time + 1 >= limit


@pytest.mark.parametrize(
    ("env", "limit", "options", "states", "ends"),
    [
        (Cut(jax.jit(at_the_limit)), 7.0, {}, 3, False),
        (Cut(lambda time, limit: limit - 1 == time), 7, {"time_limit": True}, 3, False),
        (Cut(at_the_limit), jnp.array(7), {"identify": lambda state: state["cell"]}, 3, False),
        (Cut(at_the_limit, pays=lambda done: -1.0 * done), 7, {}, 7, True),
        (Cut(lambda time, limit: 2 * time >= limit), 7, {}, 5, True),
        (Cut(at_the_limit), 1, {}, 1, True),
    ],
)
def test_a_limit_inside_the_step_does_not_keep_the_clock(env, limit, options, states, ends):
    mdp = softdp.from_gymnax(env, SimpleNamespace(max_steps_in_episode=limit), 0.9, **options).mdp
    assert (mdp.num_states, mdp.exit_prob.any()) == (states, ends)
    assert mdp.horizon == (limit if "time_limit" in options else None)


def corridor(length):
    def step(key, x, action):
        ahead = jnp.where(action == 1, x + 1, x // 2)
        return ahead, x, ahead == length

    return lambda key: 0, step


@pytest.mark.parametrize("collide", [False, True])
def test_a_deep_graph_is_searched_on_the_device(monkeypatch, collide):
    monkeypatch.setattr(explorer, "PATIENCE", 20)
    if collide:
        monkeypatch.setattr(table, "fingerprint", lambda words: words[..., 0] & np.uint32(1))
    else:
        monkeypatch.setattr(explorer, "DESCENT_WORDS", 1)  # so that its table fills up
    size = 100 + collide  # so that the two share no compiled program

    def step(key, x, action):  # a ladder, on which several pairs find the same new state
        ahead = x + jnp.array([1, 2, 2, -x])[action]
        return ahead, x, ahead >= size

    model = explore(lambda key: 0, step, 4, max_states=size)
    x = np.asarray(model.states)
    assert sorted(x) == list(range(size)) and model.exact
    ahead = x[:, None] + np.stack([x * 0 + 1, x * 0 + 2, x * 0 + 2, -x], 1)
    successor = np.asarray(model.mdp.transitions.next_states)[..., 0]
    np.testing.assert_array_equal(x[successor][ahead < size], ahead[ahead < size])
    np.testing.assert_array_equal(model.mdp.exit_prob, ahead >= size)
    np.testing.assert_array_equal(model.mdp.rewards[:, 0], x)
    np.testing.assert_array_equal(model.index(np.append(x, size)), [*range(size), -1])


def test_every_dtype_tells_states_apart(precision):
    big = 2**40 if precision == "float64" else 2**30
    options = {
        "flag": jnp.array([False, True]),
        "byte": jnp.array([-1, 127], jnp.int8),
        "half": jnp.array([1, 1.0078125], jnp.bfloat16),
        "wide": jnp.array([big, big + 1]),
        "float": jnp.array([jnp.nan, jnp.inf]),
        "close": jnp.array([1, 1 + np.finfo(precision).eps], precision),
        "complex": jnp.array([1j, 2j]),
        "key": random.split(random.key(1)),
    }

    def step(key, state, action):
        items = enumerate(options.items())
        return {k: lax.select(action == i, x[1], state[k]) for i, (k, x) in items}, 0, False

    model = explore(lambda key: {k: x[0] for k, x in options.items()}, step, len(options))
    assert model.mdp.num_states == 2 ** len(options) and model.mdp.dtype == precision
    np.testing.assert_array_equal(model.index(model.states), np.arange(2 ** len(options)))
    for name, x in options.items():
        assert model.states[name].dtype == x.dtype
    np.testing.assert_array_equal(np.unique(model.states["wide"]), [big, big + 1])


def test_zeros_are_one_state_unless_the_step_can_tell_them_apart():
    def flip(reward):
        return explore(lambda key: jnp.array([0.0, jnp.nan]), lambda k, x, a: (-x, reward(x), 0), 1)

    assert flip(lambda x: x[0] + 1).mdp.num_states == 1
    np.testing.assert_array_equal(flip(lambda x: jnp.signbit(x[0])).mdp.rewards, [[0], [1]])


def test_a_state_takes_the_dtype_that_holds_both_reset_and_step():
    model = explore(lambda key: 0, lambda key, x, a: (x + 0.5, 1, x >= 1), key=random.PRNGKey(0))
    np.testing.assert_array_equal(model.states, [0, 0.5, 1])


@pytest.mark.parametrize("dtype", ["int32", int])
def test_the_action_has_the_integer_type_that_step_needs(dtype):
    model = explore(lambda key: jnp.zeros((), dtype), lambda k, x, a: (lax.max(x, a), 0, False))
    assert model.states.tolist() == [0, 1]


def test_a_forbidden_action_is_not_followed():
    def step(key, stock, action):
        return stock - action, jnp.where(stock < action, -jnp.inf, action), False

    model = explore(lambda key: 2, step)
    assert model.states.tolist() == [2, 1, 0]
    assert model.mdp.action_mask[:, 1].tolist() == [True, True, False]


def loop(key, x):
    return lax.while_loop(lambda n: random.bernoulli(random.fold_in(key, n), x), lambda n: n + 1, 0)


@pytest.mark.parametrize(
    ("function", "certain", "uncertain"),
    [
        (lambda key, x: random.uniform(key) < x, [0.0, 1.0], [1e-30, 0.5]),
        (lambda key, x: random.bernoulli(key, x, (2,)).astype(int) * 3, [0.0, 1.0], [0.999]),
        (lambda key, x: 1 + x * random.normal(key), [0.0], [1e-3]),
        (lambda key, x: jnp.signbit(x * random.normal(key)), [], [0.0]),
        (lambda key, x: x * jnp.log(random.uniform(key)), [], [0.0]),
        (lambda key, x: random.randint(key, (), 0, 3) * (x > 0), [0.0], [1.0]),
        (lambda key, x: lax.cond(x > 0, random.uniform, lambda key: 1.0, key), [0.0], [1.0]),
        (lambda key, x: jnp.array([x, random.uniform(key)])[x.astype(int)], [0.0], [1.0]),
        (lambda key, x: jnp.zeros(2).at[random.bernoulli(key, x) * 1].set(1), [0.0], [0.5]),
        (lambda key, x: random.key_data(key)[0] == 7, [], [0.0]),
        (loop, [], [1e-9]),
    ],
)
def test_certainty_is_proved_and_never_guessed(function, certain, uncertain):
    check = jax.jit(jax.vmap(functools.partial(is_certain, function, random.key(0))))
    expected = [True] * len(certain) + [False] * len(uncertain)
    assert check(jnp.array(certain + uncertain)).tolist() == expected


def test_an_event_that_was_never_drawn_is_not_called_exact():
    model = explore(lambda key: 0, lambda key, x, a: (x, random.uniform(key) < 1e-12, True))
    assert not model.mdp.rewards.any() and not model.exact and model.exact_start


@pytest.mark.parametrize("make", [random.key, random.PRNGKey])
def test_a_key_that_is_carried_in_the_state_is_drawn_anew(make):
    def step(key, state, action):
        carried, own = random.split(state["key"])
        return {"x": 0, "key": carried}, random.bernoulli(own, 0.25), False

    model = explore(lambda key: {"x": 0, "key": make(0)}, step, identify=lambda state: state["x"])
    assert not model.exact
    np.testing.assert_allclose(model.mdp.rewards, 0.25, atol=0.06)


@pytest.mark.parametrize("horizon", [None, 2])
def test_the_standard_error_is_that_of_the_closed_form(horizon):
    def step(key, x, action):  # from 0, to 1 with a chance of 0.3; that pays 10, and both end
        move, noise = random.split(key)
        reward = jnp.where(x == 0, 2 * random.normal(noise), 10.0) - 100 * action
        return 1, reward, (x == 1) | random.bernoulli(move, 0.7)

    discounts, draws = np.array([0.0, 0.9]), 20_000
    model = explore(lambda key: 0, step, 2, discounts, samples=draws, horizon=horizon)
    expected = np.sqrt((4 + (10 * discounts) ** 2 * 0.3 * 0.7) / draws)
    np.testing.assert_allclose(model.standard_error(), expected, rtol=0.03)
    np.testing.assert_allclose(model.mdp.exit_prob[..., 0, :], 0.7, atol=0.015)


def test_the_standard_error_covers_the_luck_of_tied_actions():
    """Each of 60 steps has two actions that pay 1 with a chance of 1/2."""
    model = explore(lambda key: 0, lambda k, x, a: (x + 1, random.bernoulli(k), x == 59), 2, 0.99)
    weights, spread = 0.99 ** np.arange(60), 0.5 / model.samples**0.5
    noise = spread * np.linalg.norm(weights)
    bias = spread * weights.sum() / np.pi**0.5  # the mean of the larger of two normals
    assert start_value(model) - weights.sum() / 2 > 2 * noise
    assert model.standard_error() == pytest.approx(np.hypot(noise, bias), rel=0.2)
    assert model.standard_error(policy=np.zeros(60, int)) == pytest.approx(noise, rel=0.01)


def test_a_random_start_is_sampling_error_too():
    model = explore(lambda key: random.bernoulli(key, 0.2), lambda key, x, a: (x, 5.0 * x * a, 1))
    assert model.exact_steps and not model.exact_start and not model.exact
    error = model.standard_error(policy=np.ones(2, int))
    assert error == pytest.approx(5 * 0.4 / 256, rel=0.02)
    assert abs(5 * model.mdp.initial[model.index(True)] - 1) < 4 * error


def test_too_many_states_name_the_field_that_keeps_changing():
    def step(key, state, action):
        return Place(state.pos.at[1].set(action), state.time + 1), 0.0, False

    with pytest.raises(softdp.TooLargeError, match=r"= 200 .* keep changing: state.time \(") as e:
        explore(lambda key: Place(jnp.zeros(2, int), 0), step, max_states=200)
    assert "pos" not in str(e.value)
    with pytest.raises(softdp.TooLargeError, match="max_states = 9 "):
        explore(*corridor(10), max_states=9)


def test_identify_may_not_drop_what_matters():
    def step(key, state, action):
        return Place((state.pos + action) % 5, state.time + 1), 1.0, state.time >= 3

    with pytest.raises(ValueError, match=r"identify merges .* state.time \(2 and 3\)"):
        explore(lambda key: Place(0, 0), step, identify=lambda state: state.pos)


@pytest.mark.parametrize(
    ("limit", "message"), [(50, "different outcomes"), (10**6, "more states than can be checked")]
)
def test_identify_may_not_drop_a_distant_time_limit(limit, message):
    def step(key, state, action):
        return Place(action, state.time + 1), 1.0, state.time == limit

    with pytest.raises(ValueError, match=f"{message}.* state.time"):
        explore(lambda key: Place(0, 0), step, identify=lambda state: state.pos, max_states=200)


def test_identify_may_not_drop_what_seldom_matters():
    def step(key, windy, action):
        turn, gust = random.uniform(key, (2,))
        return turn < 0.02, windy & (gust < 0.02), False

    with pytest.raises(ValueError, match="different outcomes"):
        explore(lambda key: False, step, identify=lambda windy: 0)


def test_identify_may_drop_what_step_reads_to_no_effect():
    def step(key, state, action):  # the sign of the position is a mirror image
        ahead = state.pos + action * jnp.sign(state.pos)
        return Place(ahead, state.time + 1), abs(ahead), abs(ahead) == 4

    def reset(key):
        return Place(random.rademacher(key, ()), 0)

    model = explore(reset, step, identify=lambda state: abs(state.pos))
    assert model.exact_steps and model.mdp.rewards.tolist() == [[1, 2], [2, 3], [3, 4]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": lambda k, x, a: (x, 0.0)}, r"step must return \(state, reward, done\)"),
        ({"step": lambda k, x, a: (x, jnp.ones(2), True)}, "scalar reward"),
        ({"step": lambda k, x, a: ((x, x), 0.0, True)}, "reset returns a state like"),
        ({"step": lambda k, x, a: (jnp.ones(2), 0.0, True)}, r"state has shape \(\) after reset"),
        ({"step": lambda k, x, a: (x, jnp.nan, True)}, r"rewards\[0, 0\]"),
        ({"identify": lambda x: None}, "identify returned no numbers"),
        ({"actions": 0}, "num_actions"),
        ({"discount": 1.5}, "discount"),
        ({"samples": 1}, "samples"),
        ({"max_states": 1e6}, "max_states"),
        ({"key": 0}, "key must be one PRNG key"),
    ],
)
def test_bad_input_is_named(change, message):
    reset, step = corridor(3)
    with pytest.raises(ValueError, match=message):
        explore(**{"reset": reset, "step": step, **change})


def test_wrappers_and_continuous_actions_are_refused():
    class Wrapper:
        _env = Rooms()

        def __getattr__(self, name):
            return getattr(self._env, name)

    class Steered(Rooms):
        def action_space(self, params):
            return SimpleNamespace(low=0, high=1)

    for env, message in [(Wrapper(), "the wrapper Wrapper"), (Steered(), "must be Discrete")]:
        with pytest.raises(ValueError, match=message):
            softdp.from_gymnax(env, None, 0.9)


def test_the_example_agent_learns_to_have_no_regret():
    regret = exact_regret.main(["--rounds", "150"])
    assert regret[0] > 0.5 and -1e-6 < regret[-1] < 0.05


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")  # by gymnax itself
@pytest.mark.parametrize("fail_prob", [0.0, 1 / 3])
def test_gymnax_four_rooms(gymnax, float32, fail_prob):
    env, params = gymnax.make("FourRooms-misc")
    model = softdp.from_gymnax(env, params.replace(fail_prob=fail_prob), 0.9, samples=256)
    assert model.mdp.num_states == 103
    check_rooms(model, fail_prob)


def test_gymnax_deep_sea_and_catch(gymnax, float32):
    sea = softdp.from_gymnax(*gymnax.make("DeepSea-bsuite"), 1.0)
    assert sea.exact and start_value(sea) == pytest.approx(0.99, abs=1e-5)
    catch = softdp.from_gymnax(*gymnax.make("Catch-bsuite"), 0.9)
    assert catch.exact_steps and not catch.exact
    assert start_value(catch) == pytest.approx(0.9**8, abs=1e-5)
