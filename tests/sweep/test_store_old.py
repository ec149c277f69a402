"""Stores and files that release 0.1 wrote."""

import functools
import shutil
import tarfile

import jax
import numpy as np
import pytest
import xarray as xr
from release_0_1 import ARCHIVE, DATA, forest, ragged, ring, sweep, timed
from test_store import contents, solved  # noqa: F401

import softdp
from softdp._sweep import store

# ruff: noqa: F811


@pytest.fixture
def old(tmp_path):
    with tarfile.open(DATA / ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("whole", 0),
        ("half", 2),
        ("none", 4),
        ("float32", 0),
        ("horizon", 0),
        ("operator", 0),
        ("zeros", 0),
    ],
)
def test_opens_and_resumes(old, solved, name, missing):
    before = store.read(old / name).load()
    assert (before["status"] == -1).sum() == 2 * missing
    with jax.enable_x64(name != "float32"):
        result = sweep(name, old / name).load()
        assert len(solved) == missing and not result["status"].any()
        xr.testing.assert_equal(result["value"].where(before["status"] == 0), before["value"])
        files = contents(old)
        xr.testing.assert_equal(sweep(name, old / name), result)
        assert contents(old) == files
        fresh = sweep(name, None)
    rtol = 1e-4 if name == "float32" else 1e-9
    xr.testing.assert_allclose(result["value"], fresh["value"], rtol=rtol)


def test_other_sweeps_are_refused(old):
    def only_at(point):
        return lambda fire: forest(fire, wait=4 + 1e-6 * (fire == point))

    def other(**options):
        return {"model": functools.partial(forest, **options)}

    before = contents(old)
    for name, changes, cause in [
        ("whole", {"model": only_at(0.2)}, "model"),
        ("half", {"model": only_at(0.1)}, "model"),
        ("whole", other(discount=0.9000001), "model"),
        ("whole", other(initial=[0.3, 0.3, 0.4]), "model"),
        ("whole", other(action_weights=[1, 1.001]), "model"),
        ("none", other(state_names="abc"), "model"),
        ("none", other(horizon=3), "model"),
        ("none", {"alpha": [0.0, 0.5, 1, 3]}, "grid"),
        ("none", {"discount": 0.9}, "grid"),
        ("none", {"tol": 1e-3}, "tolerance"),
        ("horizon", {"model": timed(horizon=4)}, "model"),
        ("horizon", {"model": timed(final_value=(0, 1, 5.000001))}, "model"),
        ("operator", {"model": ring(shift=2)}, "model"),
        ("float32", {"model": forest()}, "precision"),
    ]:
        with pytest.raises(ValueError, match=f"another {cause}"):
            sweep(name, old / name, **changes)
    with jax.enable_x64(False):
        mdp = forest()
        swapped = softdp.MDP(mdp.transitions[:, ::-1], mdp.rewards[:, ::-1], 0.9)
        for model in (swapped, forest(cut=2.01), forest(action_names="ab")):
            with pytest.raises(ValueError, match="another model"):
                sweep("float32", old / "float32", model=model)
    assert contents(old) == before


def test_a_resumed_store_knows_all_its_models(old):
    sweep("none", old / "none")
    with pytest.raises(ValueError, match="another model"):
        sweep("none", old / "none", model=functools.partial(forest, action_names="ab"))


def test_values_spoiled_by_a_huge_one_are_solved_again(old, solved):
    assert abs(store.read(old / "pit")["value"][0, 0] - 18) > 1
    result = sweep("pit", old / "pit")
    assert len(solved) == 1
    xr.testing.assert_equal(result, sweep("pit", None))
    np.testing.assert_allclose(result["value"][0, :2], [18, 20], rtol=1e-4)


def test_failed_lanes_open_and_are_solved_again(old, solved):
    assert (store.read(old / "failed")["status"] == softdp.Status.MAX_ITER).all()
    with pytest.warns(RuntimeWarning, match="MAX_ITER"):
        sweep("failed", old / "failed")
    assert len(solved) == 4


def test_damage_is_repaired(old, solved):
    expected = store.read(old / "whole").load()
    (old / "whole/value/c/0/1/0").unlink()
    assert store.read(old / "whole")["status"].values.tolist() == [[0, -1]] * 2 + [[0, 0]] * 2
    shutil.rmtree(old / "whole/alpha/c")
    with pytest.raises(ValueError, match=r"alpha in .* is missing"):
        store.read(old / "whole")
    xr.testing.assert_allclose(sweep("whole", old / "whole")["value"], expected["value"], rtol=1e-9)
    assert len(solved) == 1


def test_model_files_open():
    loaded, probe = softdp.load(DATA / "ragged_v1.npz"), np.sin(np.arange(300.0))
    expected = np.arange(300) + 0.9 * np.append(probe[1:], probe.mean())
    for mdp in (loaded, ragged()):
        np.testing.assert_allclose(softdp.q_values(mdp, probe)[:, 0], expected, rtol=1e-13)


def test_a_float32_file_keeps_the_digits_of_its_discount(tmp_path, float32):
    softdp.sweep(forest(discount=0.9999), alpha=[0.0, 1], store=tmp_path)
    softdp.sweep(softdp.load(DATA / "float32_v1.npz"), alpha=[0.0, 1], store=tmp_path)
    with pytest.raises(ValueError, match="another model"):
        softdp.sweep(forest(discount=np.float32(0.9999)), alpha=[0.0, 1], store=tmp_path)
