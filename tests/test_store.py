"""A sweep's store: interruption, a full disk, and stores of other sweeps."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr

import softdp
from softdp import MDP, _sweep, problems
from softdp._sweep import store

ROOT = Path(__file__).parents[1]
GRID = {"alpha": [0.0, 3, 1, 2, 0.5], "fire": [0.1, 0.2], "tol": 1e-8, "chunk": 2}


def run(path, model=problems.forest, **changes):
    return softdp.sweep(model, store=path, **(GRID | changes))


def contents(path):
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in path.rglob("*")}


@pytest.fixture
def solved(monkeypatch):
    """The regions that are solved during a test."""
    regions, solve = [], _sweep.solve_chunk
    monkeypatch.setattr(_sweep, "solve_chunk", lambda *a: regions.append(a[2]) or solve(*a))
    return regions


def test_equals_memory_and_is_not_solved_again(tmp_path, solved):
    def model(fire, kind):
        mdp = problems.forest(fire=fire)
        return MDP(mdp.transitions, mdp.rewards, 0.9, state_names=["=1+1", "007", "NA"])

    options = {"kind": ["1-2", "é"], "fields": ["policy"], "discount": 0.5}
    expected = run(None, model, **options)
    xr.testing.assert_equal(run(tmp_path, model, **options), expected)
    before, count = contents(tmp_path), len(solved)
    xr.testing.assert_equal(run(tmp_path, model, **options), expected)
    assert contents(tmp_path) == before and len(solved) == count
    plain = xr.open_zarr(tmp_path, consolidated=False)
    assert plain["value"].sel(state="007", alpha=3, fire=0.2, kind="é").item() > 0


KILLED = """
import json, os, signal, sys, jax, softdp
jax.config.update("jax_enable_x64", True)
def kill(event, args):
    if event == "os.rename" and os.fspath(args[1]).endswith(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill)
softdp.sweep(softdp.problems.forest, store=sys.argv[1], **json.loads(sys.argv[3]))
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_resumes_after_kill(tmp_path, solved):
    moment = "status/c/2/0"  # the third of six chunks lacks only its last file
    command = [sys.executable, "-c", KILLED, tmp_path / "s", moment, json.dumps(GRID)]
    assert subprocess.run(command, cwd=ROOT, timeout=120).returncode == -signal.SIGKILL
    result = run(tmp_path / "s")
    assert len(solved) == 4
    xr.testing.assert_equal(result, run(None))


@pytest.mark.parametrize("room", [12, 26, 31])
def test_resumes_after_a_full_disk(tmp_path, monkeypatch, room):
    replace, files = os.replace, iter(range(room))

    def until_full(source, target):
        if next(files, None) is None:
            if os.path.isfile(source):
                os.truncate(source, 3)
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "replace", until_full)
        run(tmp_path / "s")
    xr.testing.assert_equal(run(tmp_path / "s"), run(None))


def test_resumes_with_the_chunks_it_began_with(tmp_path, solved):
    expected = run(tmp_path).load()
    (tmp_path / "status/c/1/1").unlink()
    solved.clear()
    xr.testing.assert_equal(run(tmp_path, chunk=5), expected)
    assert solved == [(slice(2, 4), slice(1, 2))]


def test_a_store_larger_than_the_disk_is_refused(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="the store needs"):
        run(tmp_path / "s")
    assert not os.listdir(tmp_path)


def test_other_sweeps_are_refused(tmp_path):
    run(tmp_path)
    before = contents(tmp_path)
    for changes, cause in [
        ({"model": lambda fire: problems.forest(fire=fire, timber=2 + (fire > 0.15))}, "model"),
        ({"model": lambda fire: problems.forest(fire=fire, discount=0.91)}, "model"),
        ({"alpha": [0.0, 3, 1, 2, 0.51]}, "grid"),
        ({"discount": 0.8}, "grid"),
        ({"tol": 1e-7}, "tolerance"),
        ({"max_iter": 5}, "max_iter"),
        ({"fields": ["q"]}, "choice of fields"),
    ]:
        with pytest.raises(ValueError, match=f"another {cause}"):
            run(tmp_path, **changes)
    with jax.enable_x64(False), pytest.raises(ValueError, match="another precision"):
        run(tmp_path)
    assert contents(tmp_path) == before


def test_operators_are_known_by_function_and_params(tmp_path):
    def sweep(shift, stay):
        def expect(stay, v):
            return (stay * v + (1 - stay) * v[(np.arange(3) + shift) % 3])[:, None]

        mdp = MDP(softdp.Operator(expect, stay), [[1.0], [0], [0]], 0.9)
        return softdp.sweep(mdp, alpha=0, store=tmp_path)

    xr.testing.assert_equal(sweep(1, 0.5), sweep(1, 0.5))
    for other in [(2, 0.5), (1, 0.25)]:
        with pytest.raises(ValueError, match="another model"):
            sweep(*other)


def test_anything_else_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    xr.Dataset({"x": 1}).to_zarr(tmp_path / "theirs", consolidated=False)
    shutil.copytree(ROOT / "tests/data/sweep_v1", tmp_path / "newer")
    meta = tmp_path / "newer/zarr.json"
    meta.write_text(meta.read_text().replace('"softdp_store": 1', '"softdp_store": 2'))
    before = contents(tmp_path)
    for name in ("", "notes.txt", "theirs", "newer"):
        with pytest.raises(ValueError, match="upgrade" if name == "newer" else "not the store"):
            run(tmp_path / name)
    assert contents(tmp_path) == before


def test_failed_lanes_stay_reported(tmp_path):
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="MAX_ITER"):
            assert run(tmp_path, max_iter=1)["value"].isnull().any()


def test_version_1_opens():
    result = store.read(ROOT / "tests/data/sweep_v1")
    assert result["state"].values.tolist() == ["good", "worn", "broken"]
    assert result["value"].sel(alpha=0, state="good") == pytest.approx(7.1875 / 0.1225)
    assert not result["status"].any()
