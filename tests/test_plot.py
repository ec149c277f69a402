"""Pictures of sweeps."""

import io
import sys

import numpy as np
import pytest

import softdp
from softdp import MDP, problems

MAP = ["S.#", "..G"]


@pytest.fixture(scope="module")
def plot(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MPLCONFIGDIR", str(tmp_path_factory.getbasetemp()))
        pytest.importorskip("matplotlib")
        return softdp.plot


@pytest.fixture(scope="module")
def result():
    def model(slip):
        return problems.gridworld(MAP, slip=slip)

    return softdp.sweep(model, alpha=[1, 0, 0.01], slip=[0, 0.2], fields=["policy"])


def test_curves_show_the_numbers(plot, result):
    values, entropies = plot.curves(result).axes
    lane = result.sortby("alpha").sel(slip=0.2)
    np.testing.assert_array_equal(values.lines[1].get_data(), [lane["alpha"], lane["start_value"]])
    np.testing.assert_array_equal(entropies.lines[1].get_ydata(), lane["mean_entropy"])
    assert values.get_xscale() == "symlog"
    assert [text.get_text() for text in values.get_legend().texts] == ["slip = 0", "slip = 0.2"]
    assert len(plot.curves(result.sel(alpha=1, slip=0), states=[0, 1]).axes[0].lines) == 2


def test_curves_show_returns_and_a_title(plot, result):
    lane = result.sortby("alpha").sel(slip=0)
    lane = lane.assign(start_return=("alpha", [3, 2, 1]), start_entropy=("alpha", [4, 5, 6]))
    figure = plot.curves(lane, title="Rooms")
    assert [x.lines[0].get_ydata().tolist() for x in figure.axes[:2]] == [[3, 2, 1], [4, 5, 6]]
    assert len(figure.axes) == 4 and figure.get_suptitle() == "Rooms"
    sparse = plot.curves(lane.assign_attrs(regulariser="Tsallis"))
    assert sparse.axes[1].get_ylabel() == "discounted entropy (Tsallis)"


def test_names_are_not_read_as_mathematics(plot, result):
    names = [r"$\oops$", "_b", *"cdef"]
    figure = plot.curves(result.assign_coords(state=names), states=names[:2], title=names[0])
    figure.savefig(io.BytesIO())
    assert len(figure.axes[0].get_legend().texts) == 4


def test_arrows_follow_the_policy(plot, result):
    figure = plot.grid(result.sel(slip=0), MAP, alphas=[0])
    figure.savefig(io.BytesIO())
    arrows = figure.axes[0].collections[0]
    drawn = set(zip(arrows.X, arrows.Y, np.sign(arrows.U), np.sign(arrows.V), strict=True))
    assert drawn == {(0, 0, 1, 0), (0, 0, 0, 1), (1, 0, 0, 1), (0, 1, 1, 0), (1, 1, 1, 0)}
    assert figure.axes[0].images[1].get_array()[1, 1] == pytest.approx(-1)


def test_refusals(plot, result):
    lane = result.sel(slip=0)
    for call, message in [
        (lambda: plot.grid(result, MAP), "select one slip"),
        (lambda: plot.grid(lane.drop_vars("policy"), MAP), "fields="),
        (lambda: plot.grid(lane), "121 cells"),
        (lambda: plot.grid(lane, MAP, moves=["up"]), "for each action"),
        (lambda: plot.grid(lane.assign_coords(action=range(4)), ["SFH", "FFG"]), "pass moves"),
        (lambda: plot.curves(lane, states=["x"]), "no state 'x'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="result of softdp"):
        plot.curves(MDP([[[1]]], [[0]], 0.5))


def test_a_label_may_start_with_an_underscore(plot, result):
    legend = plot.curves(result.rename(slip="_slip")).axes[0].get_legend()
    assert [text.get_text() for text in legend.texts] == ["_slip = 0", "_slip = 0.2"]


def test_everything_imports_without_matplotlib(result, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "softdp.plot", raising=False)
    monkeypatch.delitem(vars(softdp), "plot", raising=False)
    exec("from softdp import *", imported := {})
    with pytest.raises(ImportError, match=r"softdp\[plot\]"):
        imported["plot"].curves(result)


def test_values_of_minus_infinity(plot):
    walk, final = problems.gridworld(["S..G"]), [-np.inf] * 3 + [0]
    options = {"terminal": walk.terminal, "horizon": 2, "final_value": final}
    result = softdp.sweep(
        MDP(walk.transitions, walk.rewards, 1.0, **options), alpha=[0, 1], fields=["policy"]
    )
    figure = plot.grid(result, ["S..G"])
    assert [text.get_text() for text in figure.axes[0].texts] == ["−∞", "G"]
    assert set(figure.axes[0].collections[0].X) == {1, 2}
    for figure in (plot.grid(result, ["S..G"]), plot.curves(result, states=[0, 1])):
        figure.savefig(io.BytesIO())
