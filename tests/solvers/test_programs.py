"""What the compiled programs hold, and when they are compiled."""

import functools
import re
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import goto, random_model

import softdp
from softdp import problems
from softdp._linear import prepared, sparse_lu
from softdp._linear.gauss_seidel import GaussSeidel
from softdp._linear.ordering import Ordering
from softdp._solvers.criteria import undiscounted


def program(platform, function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def value_and_gradient(mdp):
    return jax.value_and_grad(lambda alpha: softdp.solve(mdp, alpha).value.sum())(jnp.ones(3))


def test_the_cuda_program_stays_on_the_device_in_full_precision(float32):
    def exported(mdp):
        flat, tree = jax.tree.flatten(mdp)
        function = jax.jit(lambda flat: value_and_gradient(tree.unflatten(flat)))
        return jax.export.export(function, platforms=["cuda"])(flat).mlir_module()

    texts = [exported(mdp) for mdp in (random_model(0, 300).mdp(), problems.replacement(300))]
    products = re.findall(r"stablehlo\.dot_general.*", "".join(texts))
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert not any("callback" in text for text in texts)


def test_only_large_sparse_models_hold_a_callback():
    def holds(mdp, method="auto"):
        return "callback" in program("cpu", lambda: softdp.solve(mdp, method=method).value)

    assert holds(problems.replacement(300))
    assert not holds(problems.replacement(300), "value_iteration")
    assert not holds(problems.replacement(256))
    assert not holds(random_model(0, 300).mdp())


def test_the_callback_runs_only_when_it_pays(monkeypatch):
    calls, factorise = [], sparse_lu.solve
    monkeypatch.setattr(sparse_lu, "solve", lambda *args: calls.append(1) or factorise(*args))
    mixing = problems.garnet(jax.random.key(0), 2000, 2, 3)
    jax.block_until_ready(jax.vmap(lambda alpha: softdp.solve(mixing, alpha))(jnp.array([0, 0.1])))
    assert not calls
    assert softdp.solve(problems.replacement(2000)).iterations < 100 and not calls  # it is ordered
    plane = problems.gridworld(["." * 60] * 59 + ["." * 59 + "G"], 0.99999, slip=0.2)
    assert softdp.evaluate(plane, np.full((3600, 4), 0.25)).iterations < 100 and calls


def test_a_scalar_loop_is_one_kernel():
    """Otherwise each step would be several, and a hundred times slower."""
    plan = Ordering(np.zeros(1, np.int32), np.zeros((9000, 4), np.int32), np.int32(9000))
    text = jax.jit(prepared._run).lower(plan, np.ones(5000)).compile().as_text()
    assert "xla_cpu_small_call" in text
    places = np.zeros(9000, np.int32)
    sweeps = places, np.ones(9000), places, places, places, places, np.int32(9000)
    lane = (
        np.ones((5000, 2, 1)),
        np.ones((5000, 2, 1)),
        np.ones((5000, 1)),
        np.ones(1),
        np.ones(1, bool),
    )
    text = (
        jax.jit(lambda *x: GaussSeidel(*x[0]).maximise(*x[1]))
        .lower(sweeps, lane)
        .compile()
        .as_text()
    )
    assert "xla_cpu_small_call" in text


def test_a_jitted_solve_transfers_nothing():
    mdp, alphas = random_model(0).mdp(), jnp.array([0, 0.1])
    solve = jax.jit(softdp.solve)
    with jax.transfer_guard("disallow_explicit"):
        solution = jax.block_until_ready(solve(mdp, alphas))
    assert solution.converged.all()


def test_new_values_do_not_recompile(caplog):
    def run(seed, gamma, alpha, tol):
        mdp = random_model(seed, gamma=gamma).mdp()
        return softdp.solve(mdp, alpha, tol=tol).policy, jitted(mdp, alpha).value

    jitted = jax.jit(softdp.solve)
    with jax.log_compiles():
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text
        run(0, 0.9, 0.1, 1e-6)
        caplog.clear()
        run(1, 0.0, 0.0, 1e-3)
        run(2, 0.999, 7.0, 1)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("alpha", [0.1, np.linspace(0, 1, 64)])
def test_memory_stays_near_the_models(alpha):
    mdp = problems.garnet(jax.random.key(0), 20_000, 5, 20)
    compiled = jax.jit(lambda mdp: softdp.solve(mdp, alpha).value).lower(mdp).compile()
    model, q = sum(x.nbytes for x in jax.tree.leaves(mdp)), mdp.rewards.nbytes * np.size(alpha)
    assert compiled.memory_analysis().temp_size_in_bytes <= 2 * model + 6 * q


def test_a_solve_passes_debug_nans():
    mdp = goto().mdp()
    with jax.debug_nans(True):
        assert softdp.solve(mdp, 0.1).converged


def test_strict_promotion_settings_are_no_obstacle():
    def loss(alpha):
        solution = softdp.solve(random_model(0).mdp(), alpha)
        return solution.value.sum() + solution.entropy.sum()

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert (jax.vmap(jax.grad(loss))(jnp.array([0.1, 1.0])) > 0).all()


def test_import_is_light_and_changes_no_setting():
    code = (
        "import sys, jax, softdp; assert not jax.config.jax_enable_x64;"
        "print(*{'xarray', 'pandas', 'matplotlib', 'gymnasium', 'optax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


PRECISION_AS_A_CONTEXT = """
import jax, numpy as np, softdp
table = softdp.Sparse((np.arange(400)[:, None, None] + 1) % 400, np.ones((400, 1, 1)))
with jax.enable_x64(True):
    value = softdp.solve(softdp.MDP(table, np.eye(400, 1), 0.999)).value
    print(value.dtype, float(value[0]))
"""


def test_float64_as_a_context_reaches_the_host():
    """The host's thread does not see the context, but it would see this suite's global flag."""
    command = [sys.executable, "-c", PRECISION_AS_A_CONTEXT]
    dtype, value = subprocess.check_output(command, text=True).split()
    assert dtype == "float64" and float(value) == pytest.approx(1 / (1 - 0.999**400), rel=1e-9)


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_a_small_solve_is_a_small_program(form):
    text = program("cpu", softdp.solve, random_model(0, 40, 4).mdp(form), 0.1)
    assert text.count("\n") <= 1300 and text.count("stablehlo.while") <= 6


def test_a_program_holds_only_what_can_run(monkeypatch):
    mdp, reached = random_model(0, 60).mdp(), []
    solve_total = undiscounted.solve
    monkeypatch.setattr(
        undiscounted, "solve", lambda *args: reached.append(1) or solve_total(*args)
    )
    plain = program("cpu", functools.partial(softdp.solve, method="value_iteration"), mdp)
    assert "getrf" in program("cpu", softdp.solve, mdp)
    assert "custom_call" not in plain and "dynamic_slice" not in plain and not reached
    program("cpu", lambda gamma: softdp.solve(mdp.replace(discount=gamma)), 0.9)
    assert reached


def test_new_values_are_not_traced_again():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def run(mdp, alpha):
        return softdp.solve(mdp, alpha).value

    for seed, gamma in enumerate([0.9, 0.0, 0.9999]):
        model = random_model(seed, gamma=gamma)
        np.testing.assert_allclose(run(model.mdp(), seed / 2), model.optimal(seed / 2), rtol=1e-8)
