"""A sweep's store: interruption, a full disk, and stores of other sweeps."""

import errno
import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr

import softdp
from softdp import MDP, _sweep, problems
from softdp._sweep import lock, store

ROOT = Path(__file__).parents[2]
GRID = {"alpha": [0.0, 3, 1, 2, 0.5], "fire": [0.1, 0.2], "tol": 1e-8, "chunk": 2}


def run(path, model=problems.forest, **changes):
    return softdp.sweep(model, store=path, **(GRID | changes))


def contents(path):
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in path.rglob("*")}


@pytest.fixture
def solved(monkeypatch):
    """The regions that are solved during a test."""
    regions, solve = [], _sweep.solve_chunk
    monkeypatch.setattr(_sweep, "solve_chunk", lambda *a: regions.append(a[1]) or solve(*a))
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
    meta.write_text(meta.read_text().replace('"softdp_store": 1', '"softdp_store": 3'))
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


@pytest.mark.parametrize("suffix", ["#2", "?a=1", ";b", "::c", "%20", " [é]*", "/x#y/z"])
def test_any_path_is_its_own_store(tmp_path, suffix):
    first = tmp_path / "run"
    if "/" not in suffix:
        run(first, alpha=[0.0, 1], fire=0.3)
    expected = run(None, alpha=[0.0, 1], fire=[0.1])
    xr.testing.assert_equal(run(f"{first}{suffix}", alpha=[0.0, 1], fire=[0.1]), expected)
    xr.testing.assert_equal(store.read(Path(f"{first}{suffix}")), expected)


DAMAGE = {
    "deleted": lambda file: file.unlink(),
    "emptied": lambda file: file.write_bytes(b""),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-5]),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "four zeros": lambda file: file.write_bytes(bytes(4)),  # which is a valid checksum of nothing
    "flipped": lambda file: file.write_bytes(bytes([(x := file.read_bytes())[0] ^ 1]) + x[1:]),
}


@pytest.mark.parametrize("harm", DAMAGE)
def test_damaged_chunks_are_pending_and_solved_again(tmp_path, solved, harm):
    expected = run(tmp_path).load()
    keys = "value/c/2/0/0 start_value/c/0/0 mean_entropy/c/0/1 iterations/c/1/0 status/c/2/1"
    for key in keys.split():
        DAMAGE[harm](tmp_path / key)
    damaged = store.read(tmp_path)
    assert damaged["status"].values.tolist() == [[-1, -1]] * 2 + [[-1, 0]] * 2 + [[-1, -1]]
    assert (damaged["value"].isnull() == (damaged["status"] == -1)).all()
    assert "8 PENDING" in _sweep.failures(damaged)
    solved.clear()
    xr.testing.assert_equal(run(tmp_path), expected)
    assert len(solved) == 5


@pytest.mark.parametrize("harm", ["deleted", "emptied", "flipped"])
def test_damaged_descriptions_and_labels_are_restored(tmp_path, solved, harm):
    expected = run(tmp_path).load()
    solved.clear()
    for key in ("value/zarr.json", "status/zarr.json", "alpha/c/0", "state/zarr.json"):
        DAMAGE[harm](tmp_path / key)
        with pytest.raises(ValueError, match="missing or damaged"):
            store.read(tmp_path)
        xr.testing.assert_equal(run(tmp_path), expected)
    parities = (tmp_path / store.PARITIES).read_bytes()
    DAMAGE[harm](tmp_path / store.PARITIES)
    xr.testing.assert_equal(run(tmp_path), expected)
    assert (tmp_path / store.PARITIES).read_bytes() == parities and not solved


@pytest.mark.filterwarnings("error")
def test_an_empty_folder_is_filled_in_place(tmp_path, monkeypatch):
    (folder := tmp_path / "disk").mkdir(0o750)
    (folder / "lost+found").mkdir()
    before = folder.stat()
    monkeypatch.chdir(folder)
    xr.testing.assert_equal(run("."), run(None))
    assert (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)
    assert os.listdir(tmp_path) == ["disk"] and {"lost+found", "value"} < set(os.listdir())


@pytest.mark.parametrize("moment", [0, 1, 2, 3, 9])
def test_resumes_after_an_interrupted_creation(tmp_path, monkeypatch, moment):
    replace, files = os.replace, iter(range(moment))

    def until_stopped(source, target):
        if next(files, None) is None:
            shutil.copytree(tmp_path / "s", tmp_path / "killed")  # before anything is tidied up
            raise OSError("stopped")
        replace(source, target)

    (tmp_path / "s").mkdir()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="stopped"):
        patch.setattr(os, "replace", until_stopped)
        run(tmp_path / "s")
    xr.testing.assert_equal(run(tmp_path / "killed"), run(None))


def test_a_second_writer_waits_and_solves_nothing_twice(tmp_path, solved):
    expected = run(None)
    solved.clear()
    with ThreadPoolExecutor(3) as pool:  # each call locks a descriptor of its own, as processes do
        results = list(pool.map(run, [tmp_path / "s"] * 3))
    assert len(solved) == 6
    for result in results:
        xr.testing.assert_equal(result, expected)


def test_an_open_result_never_shows_another_store(tmp_path):
    path = tmp_path / "s"
    results = [run(path), store.read(path)]
    results.append(pickle.loads(pickle.dumps(results[0])))
    xr.testing.assert_equal(results[0], results[2])
    for change in [
        lambda: (path / "value/c/0/0/0").unlink(),
        lambda: shutil.rmtree(path),
        lambda: run(path, fire=[0.3, 0.4]),
    ]:
        change()
        for result in results:
            with pytest.raises(OSError, match=r"has gone|written anew"):
                result["value"].compute()


def test_a_writer_never_writes_into_another_store(tmp_path, monkeypatch):
    run(tmp_path / "other", fire=[0.3, 0.4])
    expected, solve = store.read(tmp_path / "other").load(), _sweep.solve_chunk

    def replace_the_store(*arguments):
        shutil.rmtree(tmp_path / "s")
        (tmp_path / "other").rename(tmp_path / "s")
        return solve(*arguments)

    monkeypatch.setattr(_sweep, "solve_chunk", replace_the_store)
    with pytest.raises(OSError, match="written anew"):
        run(tmp_path / "s")
    xr.testing.assert_equal(store.read(tmp_path / "s"), expected)


def test_values_of_minus_infinity_are_stored_and_resumed(tmp_path, solved):
    def sweep(last):
        stay = np.eye(2)[:, None]
        mdp = MDP(stay, np.ones((2, 1)), 1.0, horizon=2, final_value=[0, last], initial=[1, 0])
        return softdp.sweep(mdp, alpha=[0, 1], store=tmp_path, chunk=1, fields=["q", "policy"])

    first = sweep(-np.inf).load()
    np.testing.assert_allclose(first["value"], [[[2, -np.inf], [1, -np.inf]]] * 2)
    np.testing.assert_allclose(first["start_value"], 2)
    assert not any(x.isnull().any() for x in first.values())
    shutil.rmtree(tmp_path / "value/c/1")
    xr.testing.assert_equal(sweep(-np.inf), first)
    assert len(solved) == 3
    for last in (0, np.finfo(float).min):
        with pytest.raises(ValueError, match="another model"):
            sweep(last)


@pytest.fixture
def without_flock(monkeypatch):
    """A function that makes `flock` fail with an error number, and leases expire quickly."""
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)

    def fail_with(number):
        def flock(*_):
            raise OSError(number, os.strerror(number))

        monkeypatch.setattr(fcntl, "flock", flock)

    return fail_with


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_resumes_without_locks_after_a_kill_on_another_host(tmp_path, without_flock, number):
    without_flock(number)
    with lock.Lock(tmp_path).held():
        record = (tmp_path / lock.LEASE).read_text().replace(socket.gethostname(), "elsewhere")
    (tmp_path / lock.LOCK).write_text("1234\nelsewhere\n")  # as release 0.2 left it
    (tmp_path / lock.LEASE).write_text("" if number == errno.ENOLCK else record)
    xr.testing.assert_equal(run(tmp_path), run(None))
    assert not (tmp_path / lock.LEASE).exists()


def test_a_lease_is_kept_while_its_writer_lives(tmp_path, without_flock, monkeypatch):
    without_flock(errno.ENOSYS)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)
    first = lock.Lock(tmp_path)
    with ThreadPoolExecutor(1) as pool, first.held():
        second = pool.submit(run, tmp_path)
        assert not wait([second], timeout=2.5).done
        first.require()
    assert not second.result()["status"].any()


def test_a_writer_that_lost_its_lease_stops(tmp_path, without_flock, monkeypatch):
    without_flock(errno.ENOSYS)
    solve = _sweep.solve_chunk
    monkeypatch.setattr(
        _sweep, "solve_chunk", lambda *a: (tmp_path / lock.LEASE).unlink() or solve(*a)
    )
    with pytest.raises(OSError, match=r"lost the lock .*softdp\.lease"):
        run(tmp_path)
    assert not (tmp_path / "value/c").exists()


def test_any_other_failure_names_the_lock(tmp_path, without_flock):
    without_flock(errno.EIO)
    with pytest.raises(OSError, match=r"cannot lock .*softdp\.lock"):
        run(tmp_path)


@pytest.mark.parametrize(
    "name", ["a/b", "/a", "a\\b", "..", "", "zarr.json", "__a", "a\0", "é" * 200, "Value", "FIRE"]
)
def test_an_axis_that_no_folder_can_hold_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="a store cannot hold the axis"):
        run(tmp_path / "s", lambda fire, **_: problems.forest(fire=fire), **{name: [1, 2]})
    assert not os.listdir(tmp_path)
