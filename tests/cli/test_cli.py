"""The `softdp` command."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import softdp
from softdp import _cli, problems
from softdp._cli import commands, models, progress

ROOT = Path(__file__).parents[2]
SWEEP = ("sweep", "forest", "--alpha", "0.1:10:3")


@pytest.fixture
def run(tmp_path, tmp_path_factory, monkeypatch, capsys):
    """Run the command in this process and an empty folder, without changing JAX's settings."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path_factory.getbasetemp()))
    monkeypatch.setattr(_cli, "_configure", lambda precision: None)
    return lambda *argv: (_cli.main(list(map(str, argv))), *capsys.readouterr())


def rows(path):
    with open(path, encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_fresh_process_uses_float64_and_the_cache(tmp_path):
    env = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")}
    env |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "softdp", "solve", "forest", "--json"]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, check=True)
    result = json.loads(done.stdout)
    assert result["precision"] == "float64" and not done.stderr
    np.testing.assert_allclose(result["value"], [26.244, 29.484, 33.484], rtol=1e-9)
    assert os.listdir(tmp_path / "softdp")


@pytest.mark.parametrize("command", [[], ["solve"], ["sweep"], ["plot"]])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        _cli.main([*command, "--help"])
    assert "examples:" in capsys.readouterr().out


def test_solve_keeps_names_and_files(run):
    Path("m.csv").write_text("state,action,next_state,probability,reward\n007,=1+1,007,1,2\n")
    status, out, _ = run("solve", "m.csv", "--discount", 0.5, "-o", "v.csv")
    assert status == 0 and "007" in out
    assert rows("v.csv") == [{"state": "'007", "value": "4.0", "action": "'=1+1", "p(=1+1)": "1.0"}]
    status, _, error = run("solve", "m.csv", "-o", "v.csv")
    assert status == 2 and "--overwrite" in error and rows("v.csv")[0]["value"] == "4.0"
    assert run("solve", "m.csv", "-o", "v.csv", "--overwrite")[0] == 0
    assert float(rows("v.csv")[0]["value"]) == pytest.approx(200)


def test_a_table_brings_its_discount(run):
    Path("m.csv").write_text("state,action,next_state,probability,reward,gamma\ns,a,s,1,2,0.75\n")
    for options, value in [((), 8), (("--discount", 0.5), 4)]:
        result = json.loads(run("solve", "m.csv", "--json", *options)[1])
        assert result["value"] == [pytest.approx(value)]


def test_gymnasium(run):
    pytest.importorskip("gymnasium")
    status, out, _ = run("solve", "FrozenLake-v1", "--json", "-o", "v.csv")
    assert status == 0 and json.loads(out)["start_value"] == pytest.approx(0.5420, abs=1e-4)
    assert [row["action"] for row in rows("v.csv")][4:6] == ["0", ""]


def test_a_horizon_has_a_time_column(run):
    np.savez("m.npz", transitions=[[[1]]], rewards=[[2]], discount=1, horizon=3)
    assert run("solve", "m.npz", "-o", "v.csv")[0] == 0
    assert [(r["time"], float(r["value"])) for r in rows("v.csv")] == [("0", 6), ("1", 4), ("2", 2)]


def test_a_model_that_changes_with_time(run):
    rewards = softdp.PerStep([[[1]], [[2]], [[4]]])
    softdp.save("m.npz", softdp.MDP([[[1]]], rewards, 1, horizon=3))
    status, out, _ = run("solve", "m.npz", "--json")
    assert status == 0 and json.loads(out)["value"] == [[7], [6], [4]]


def test_long_solves_report_each_round(run, monkeypatch):
    monkeypatch.setattr(progress, "FIRST_ROUND", 0)
    monkeypatch.setattr(progress, "SHORTEST_ROUND", 1)
    status, out, error = run("solve", "forest", "--alpha", 3, "--tol", 1e-9, "--progress", "--json")
    assert status == 0 and len({x for x in error.split("\r") if "error bound" in x}) > 1
    expected = softdp.solve(problems.forest(), 3.0).value
    np.testing.assert_allclose(json.loads(out)["value"], expected, atol=1e-8)
    status, _, error = run("solve", "forest", "--alpha", 3, "--tol", 1e-9, "--max-iter", 2)
    assert status == 1 and "no convergence in 2 backups" in error


def test_sweep_can_be_repeated(run):
    pytest.importorskip("matplotlib")
    for _ in range(2):
        status, out, error = run(*SWEEP, "--csv", "lanes.csv")
        assert (status, error) == (0, "") and "3 of 3 lanes converged" in out
    assert sorted(os.listdir()) == ["forest.png", "forest.zarr", "lanes.csv"]
    assert [float(row["alpha"]) for row in rows("lanes.csv")] == [0.1, 1, 10]
    for row in rows("lanes.csv"):
        parts = float(row["start_return"]) + float(row["alpha"]) * float(row["start_entropy"])
        assert parts == pytest.approx(float(row["start_value"]))
    assert run("plot", "forest.zarr")[0] == 0  # which draws the same picture
    picture = Path("forest.png").read_bytes()
    Path("forest.png").write_text("mine")
    assert "plot: forest-2.png" in run(*SWEEP)[1] and run("plot", "forest.zarr")[0] == 2
    assert Path("forest-2.png").read_bytes() == picture
    assert Path("forest.png").read_text() == "mine"
    status, _, error = run(*SWEEP, "--tol", 0.1, "--overwrite")
    assert status == 2 and "another tolerance" in error
    assert run("plot", "forest.zarr", "--state", 2, "-o", "state.svg")[0] == 0


def test_a_store_without_returns_resumes_and_is_drawn(run):
    pytest.importorskip("matplotlib")
    assert run(*SWEEP, "--no-returns", "--no-plot")[0] == 0
    Path("forest.zarr/status/c/0").unlink()
    status, out, error = run(*SWEEP)
    assert (status, error) == (0, "") and "start_value" in out and "start_return" not in out
    assert run("plot", "forest.zarr")[0] == 0
    assert "another choice of fields" in run(*SWEEP, "--fields", "returns")[2]


def test_sweep_axes_and_failed_lanes(run):
    options = "--discount", "0.5,0.9", "--vary", "fire=0:0.1:2", "--max-iter", 1
    status, out, error = run(*SWEEP, *options, "--no-plot", "--no-returns", "--json")
    results = json.loads(out, parse_constant=pytest.fail)["results"]
    assert status == 1 and "MAX_ITER" in error and None in results["start_value"]
    assert results["fire"] == [0, 0.1] * 6 and results["discount"] == [0.5, 0.5, 0.9, 0.9] * 3


def test_plot_a_map(run):
    pytest.importorskip("matplotlib")
    Path("room.map").write_text("S.#\n..G\n")
    assert run("plot", "room.map", "--alpha", "0,1")[:2] == (0, "plot: room.png\n")


def test_missing_extras_give_a_hint(run, monkeypatch):
    for name in ("gymnasium", "matplotlib"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "softdp.plot", raising=False)
    monkeypatch.delitem(vars(softdp), "plot", raising=False)
    assert "softdp[gymnasium]" in run("solve", "Taxi-v4")[2]
    assert "softdp[plot]" in run("plot", "gridworld")[2]
    status, _, error = run(*SWEEP)
    assert status == 0 and "softdp[plot]" in error


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required"),
        ("solve nothing", "not a file or a built-in problem"),
        ("solve missing.csv", "missing.csv"),
        ("solve book.xlsx", "CSV UTF-8"),
        ("solve forest --alpha -1", "alpha"),
        ("solve forest --discount 2", "discount"),
        ("solve forest --max-iter 0", "max_iter"),
        ("solve forest --set size=3", "it takes states"),
        ("solve forest --set fire=high", "cannot take"),
        ("solve forest --set states=1000000000000", "GiB"),
        ("solve forest -o nowhere/v.csv", "no folder"),
        ("sweep forest --alpha 0:1:5", "above 0"),
        ("sweep forest --alpha 1:2", "LOW:HIGH:COUNT"),
        ("sweep forest --alpha 1:2:99999999999", "COUNT"),
        ("sweep forest --vary tol=1,2", "another option"),
        ("sweep forest --vary fire=0.1,2", "'fire': 2"),
        ("sweep forest --no-returns --fields returns", "contradicts"),
        ("plot forest", "neither"),
        ("solve forest --alpha 1 --alpha 2", "given twice"),
        ("solve forest --set fire=0.1 --set fire=0.2", "fire is given twice"),
        ("sweep forest --vary fire=0.1 --vary fire=0.2", "fire is given twice"),
        ("solve forest --set discount=0.5 --discount 0.9", "given twice"),
        ("sweep forest --alpha 1:2:1", "both ends"),
        ("solve room.map --set layout=SG", "is the layout"),
        ("solve FrozenLake-v1 --set desc=['SG'] --set map_name=8x8", "both choose"),
        ("plot . --tol 0.1", "--tol is for a grid world"),
        ("plot . --max-iter 5", "--max-iter is for a grid world"),
    ],
)
def test_bad_input_is_one_line(run, line, message):
    status, out, error = run(*line.split())
    assert (status, out, error.count("\n")) == (2, "", 1) and message in error
    assert not os.listdir()


def test_an_ascii_terminal(run, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run("solve", "forest")[0] == 0


def test_options_take_effect(run):
    status, out, _ = run("solve", "FrozenLake-v1", "--set", "max_episode_steps=7", "--json")
    assert status == 0 and np.shape(json.loads(out)["value"]) == (7, 16)
    fields = _cli.parser().parse_args([*SWEEP, "--fields", "q", "--fields", "policy"]).fields
    assert fields == ["q", "policy"]
    softdp.save("m.npz", softdp.MDP(np.ones((1, 1, 1), "f4"), np.ones((1, 1), "f4"), 0.5))
    status, _, error = run("solve", "m.npz", "--precision", "float64")
    assert status == 2 and "holds a float32 model" in error


def test_a_random_lake_is_drawn_once():
    settings = {"map_name": None}
    lake = models.picture("FrozenLake-v1", settings)["layout"]
    for slippery in (True, False):
        mdp = models.build("FrozenLake-v1", None, **settings, is_slippery=slippery)
        assert mdp.terminal.tolist() == [cell in "GH" for cell in "".join(lake)]
    assert models.picture("FrozenLake-v1", settings | {"seed": 1})["layout"] != lake


def test_a_store_in_the_current_folder_and_repeated_pictures(run, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    assert run(*SWEEP, "--no-plot", "--out", "here")[0] == 0
    for name in ("o.svg", "o.PDF"):
        for day in ("0", "86400"):
            monkeypatch.setenv("SOURCE_DATE_EPOCH", day)
            assert run("plot", "here", "--out", name)[0] == 0
    monkeypatch.chdir("here")
    assert run(*SWEEP, "--out", ".")[0] == 0
    assert (tmp_path / "here.png").is_file()


def test_ctrl_c_inside_a_host_callback(run, monkeypatch, caplog):
    def factorise(x):
        signal.raise_signal(signal.SIGINT)
        return x

    def solve(args):
        return bool(jax.jit(lambda x: jax.pure_callback(factorise, x, x))(1.0))

    monkeypatch.setattr(commands, "solve", solve)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status, _, error = run("solve", "forest")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert (status, error.count("\n")) == (130, 1) and not caplog.records


@pytest.mark.parametrize("initial, start", [([1, 0], 2.0), ([0.5, 0.5], None)])
def test_values_of_minus_infinity(run, initial, start):
    stay, options = np.eye(2)[:, None], {"horizon": 2, "final_value": [0, -np.inf]}
    softdp.save("end.npz", softdp.MDP(stay, np.ones((2, 1)), 1.0, initial=initial, **options))
    code, out, err = run("solve", "end.npz", "--json", "--out", "values.csv")
    result = json.loads(out)
    assert (code, err, result["status"], result["start_value"]) == (0, "", "CONVERGED", start)
    assert result["value"] == [[2, None], [1, None]]
    assert [float(row["value"]) for row in rows("values.csv")] == [2, -np.inf, 1, -np.inf]
    code, out, err = run("solve", "end.npz")
    assert f"start value {start or -np.inf:g}," in out and "nan" not in out.lower()
    code, out, err = run("sweep", "end.npz", "--alpha", "0.1:1:2", "--csv", "lanes.csv")
    assert (code, err) == (0, "") and "nan" not in out.lower() and Path("end.png").exists()
    assert [float(row["start_value"]) for row in rows("lanes.csv")] == [start or -np.inf] * 2


def test_a_store_in_the_empty_current_folder(run, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    for _ in range(2):
        assert run(*SWEEP, "--out", ".")[::2] == (0, "")
    assert Path("zarr.json").exists() and (tmp_path / "empty.png").exists()
