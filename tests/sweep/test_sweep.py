"""`sweep` in memory."""

import jax
import numpy as np
import pytest

import softdp
from softdp import MDP, Status, problems
from softdp._sweep import chunks

ALPHAS = [0.5, 0.0, 2.0, 0.5, 1.0]
MOVES = np.eye(2)[None].repeat(2, 0)


def goto(prize=2.0, discount=0.9, **options):
    return MDP(MOVES, [[1.0, 0], [0, prize]], discount, **options)


def test_matches_solve_in_the_order_given():
    mdp = goto(initial=[0.25, 0.75], state_names=["007", "NA"], action_names=["=1+1", "b"])
    result = softdp.sweep(mdp, alpha=ALPHAS, tol=1e-9, fields=["policy", "q"], chunk=2)
    solution = softdp.solve(mdp, ALPHAS, tol=1e-9)
    assert result["q"].dims == ("alpha", "state", "action")
    assert result["alpha"].values.tolist() == ALPHAS
    for name in ("value", "q", "policy", "status"):
        np.testing.assert_allclose(result[name], getattr(solution, name), atol=1e-7)
    np.testing.assert_allclose(result["start_value"], solution.value @ mdp.initial)
    np.testing.assert_allclose(result["mean_entropy"], solution.entropy.mean(-1), atol=1e-7)
    assert result["q"].sel(alpha=0, state="007", action="=1+1") == pytest.approx(17.2)
    assert (result["error_bound"] <= 1e-9).all() and (result["iterations"] > 0).all()


def test_every_axis(precision):
    seen = []

    def model(prize, kind, fixed):
        seen.append(tuple(map(type, (prize, kind, fixed))))
        return goto(prize * fixed * {"one": 1, "two": 2}[kind])

    discounts, prizes = np.array([0.6, 0.9, 0.9999]), np.array([2.0, 3.0])
    result = softdp.sweep(
        model, alpha=[0, 1], discount=discounts, prize=prizes, kind=["one", "two"], fixed=1, chunk=4
    )
    assert set(seen) == {(float, str, int)}
    assert result["value"].dims == ("alpha", "discount", "prize", "kind", "state")
    assert result["value"].dtype == precision and "q" not in result
    expected = np.outer(1 / (1 - discounts), 2 * prizes)
    np.testing.assert_allclose(result["value"].sel(alpha=0, kind="two", state=1), expected, 1e-5)


def test_scalars_give_no_axis_and_batches_do():
    assert softdp.sweep(goto(), alpha=0)["value"].dims == ("state",)
    result = softdp.sweep(goto(discount=[0.6, 0.9]), alpha=0)
    assert result["value"].dims == ("batch_0", "state")
    np.testing.assert_allclose(result["value"], [[3, 5], [18, 20]])


def test_horizon_and_terminal_states():
    mdp = goto(horizon=3, terminal=[False, True])
    result, solution = softdp.sweep(mdp, alpha=[1.0]), softdp.solve(mdp, [1.0])
    assert result["value"].dims == ("alpha", "time", "state")
    np.testing.assert_allclose(result["start_value"], solution.value[:, 0, 0])
    np.testing.assert_allclose(result["mean_entropy"], solution.entropy[..., 0].mean(-1))


def test_failed_lanes_are_reported_and_the_rest_kept():
    with pytest.warns(RuntimeWarning, match="1 of 2 lanes failed .* discount=1.0"):
        result = softdp.sweep(goto(), alpha=0, discount=[0.9, 1])
    assert result["status"].values.tolist() == [Status.CONVERGED, Status.DIVERGED]
    np.testing.assert_allclose(result["value"], [[18, 20], [np.nan] * 2])
    assert np.isnan(result["mean_entropy"][1]) and np.isnan(result["start_value"][1])


def test_continuation_compiles_once_for_all_chunks_and_values(capsys):
    alphas = np.geomspace(0.01, 10, 127)
    softdp.sweep(problems.forest(), alpha=2 * alphas, chunk=64)
    compiled = []

    def listener(event, *_, **__):
        compiled.extend([event] * ("compile" in event))

    mdp = problems.forest(fire=0.2, discount=0.95)
    jax.monitoring.register_event_duration_secs_listener(listener)
    result = softdp.sweep(mdp, alpha=alphas, chunk=64, progress=True)
    jax.monitoring.unregister_event_duration_listener(listener)
    assert not compiled and "127/127" in capsys.readouterr().err
    value = result["value"].values
    np.testing.assert_allclose(softdp.backup(mdp, value, alphas), value, rtol=1e-9)


def test_chunks_follow_the_memory(monkeypatch):
    grid = chunks.Grid(goto(), np.arange(1000.0), [0.5, 0.9], (), {})
    assert chunks.chunk_shape(grid, False, None) == (1000, 2)
    monkeypatch.setattr(chunks, "memory_limit", lambda: 2**16)
    assert chunks.chunk_shape(grid, False, None) == (100, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"alpha": [1, 2, -1, 0]}, r"alpha\[2\] is -1"),
        ({"alpha": []}, "non-empty"),
        ({"alpha": np.ones((2, 2))}, "scalar or"),
        ({"discount": [0.5, 2]}, r"discount\[1\]"),
        ({"tol": 0}, "tol"),
        ({"fields": ["polcy"]}, "polcy"),
        ({"chunk": 0}, "chunk"),
        ({"state": [1]}, "rename"),
        ({"prize": [{}]}, "numbers or strings"),
        ({"prize": [1, np.nan]}, "rewards"),
        ({"horizon": [None, 2]}, "same states"),
        ({"alpha": np.ones(10**6), "discount": np.ones(10**6)}, "store="),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        softdp.sweep(goto, **{"alpha": 0, **arguments})


def test_axes_need_a_function():
    with pytest.raises(ValueError, match="must be a function"):
        softdp.sweep(goto(), alpha=0, prize=[1, 2])


@pytest.mark.parametrize("transform", [jax.grad, jax.jit])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: softdp.sweep(goto(), alpha=[0, x]),
        lambda x: softdp.sweep(goto(), alpha=1, discount=x),
        lambda x: softdp.sweep(goto(x), alpha=1),
        lambda x: softdp.sweep(goto, alpha=1, prize=[x]),
        lambda x: softdp.sweep(lambda prize: goto(prize * x), alpha=1, prize=[1, 2]),
    ],
)
def test_tracers_are_refused(transform, call):
    with pytest.raises(TypeError, match=r"not differentiable or traceable.*softdp\.solve"):
        transform(call)(0.5)


def test_jit_is_refused_even_with_concrete_arguments(tmp_path):
    mdp = goto()
    for store in (None, tmp_path):
        with pytest.raises(TypeError, match="not differentiable or traceable"):
            jax.jit(lambda store=store: softdp.sweep(mdp, alpha=1, store=store))()
    assert not list(tmp_path.iterdir())


def test_continuation_reaches_the_arguments_of_a_function(tmp_path):
    def forest(fire, timber):
        return problems.forest(1500, fire=fire, timber=timber)

    fires = np.linspace(0.05, 0.2, 101)
    for store in (None, tmp_path):
        result = softdp.sweep(forest, alpha=0.5, fire=fires, timber=[2, 3], tol=1e-6, store=store)
        assert np.median(result["iterations"]) == 1
        truth = softdp.solve(forest(fires[37], 3), 0.5).value
        np.testing.assert_allclose(result["value"][37, 1], truth, atol=1e-6, rtol=0)


def test_models_of_different_formats_share_a_chunk():
    def model(number):
        dense = softdp.MDP(np.eye(2)[None].repeat(2, 0), [[number, 0], [0, 2]], 0.9)
        table = softdp.Sparse([[[0], [1]]] * 2, np.ones((2, 2, 1)))
        return dense if number % 2 else softdp.MDP(table, dense.rewards, 0.9)

    result = softdp.sweep(model, alpha=[0.0, 1e-9], number=range(50))
    expected = np.maximum(10 * np.arange(50), 18)
    np.testing.assert_allclose(result["value"][..., 0], [expected] * 2, atol=1e-6)


def test_a_discount_that_shapes_the_rewards_is_refused():
    def normalised(discount=0.9):
        return softdp.MDP([[[1.0]]], [[1 - discount]], discount)

    with pytest.raises(ValueError, match="Rename the function's argument"):
        softdp.sweep(normalised, alpha=0, discount=[0.9, 0.5])
