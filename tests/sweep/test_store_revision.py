"""Stores that release 0.2 began, and stores to which xarray has added a variable."""

import json
import tarfile

import jax
import numpy as np
import pytest
import release_0_1
import xarray as xr
from release_0_2 import ARCHIVE, DATA, NAMES, forest, gamble, sweep
from test_store import contents, solved  # noqa: F401

from softdp._sweep import stamp, store

# ruff: noqa: F811


@pytest.fixture
def old(tmp_path):
    for name in (ARCHIVE, release_0_1.ARCHIVE):
        with tarfile.open(DATA / name) as archive:
            archive.extractall(tmp_path, filter="data")
    return tmp_path


def add_variable(path):
    best = store.read(path)["start_value"].fillna(0).rename("mine")
    best.to_dataset().assign_attrs(note="kept").to_zarr(path, mode="a", consolidated=False)
    return best


@pytest.mark.parametrize("name", NAMES)
def test_opens_whole(old, name):
    result = store.read(old / name)
    assert result.attrs["softdp_version"] == "0.2.0"
    assert np.unique(result["status"]).tolist() == [-1, 0]


@pytest.mark.parametrize("name", ["plain", "cancelling"])
def test_resumes_if_its_values_stand(old, solved, name):
    before = store.read(old / name).load()
    result = sweep(name, old / name)
    assert len(solved) == 1 and not result["status"].any()
    xr.testing.assert_equal(result["value"].where(before["status"] == 0), before["value"])
    assert json.loads(result.attrs["fingerprint"])["revision"]


@pytest.mark.parametrize("name", ["prize", "gamble", "prior"])
def test_is_refused_if_its_values_would_differ(old, name):
    before = contents(old)
    with pytest.raises(ValueError, match=r"begun by softdp 0\.2, and its values would now differ"):
        sweep(name, old / name)
    assert contents(old) == before


def test_a_store_under_risk_knows_its_outcomes(old):
    (old / "gamble/status/c/0/1").unlink()  # which leaves only the lane without risk
    value = sweep("gamble", old / "gamble")["value"].sel(state=0)
    np.testing.assert_allclose(value, [0, -1, -1], atol=1e-9)
    with pytest.raises(ValueError, match="another model"):
        sweep("gamble", old / "gamble", model=gamble(stake=20.0))


@pytest.mark.parametrize("release", ["0.1", "0.2", "today"])
def test_a_store_with_an_added_variable_is_still_a_store(old, release):
    path = old / {"0.1": "half", "0.2": "plain", "today": "new"}[release]
    options = {"alpha": release_0_1.ALPHAS} if release == "0.1" else {}
    expected = sweep("plain", old / "new", **options).load()
    (old / "new/status/c/0/1").unlink()
    mine = add_variable(path)
    assert (store.read(path)["status"] == -1).any()
    before = contents(old)
    for changes in [
        {"model": lambda fire: forest(fire, wait=4.001)},
        {"model": lambda fire: forest(fire, initial=[0, 0, 1])},
        {"fire": [0.1, 0.3]},
        {"fields": ["q"]},
    ]:
        with pytest.raises(ValueError, match="holds a sweep with another"):
            sweep("plain", path, **options, **changes)
    with jax.enable_x64(False), pytest.raises(ValueError, match="another precision"):
        sweep("plain", path, **options)
    assert contents(old) == before
    xr.testing.assert_allclose(sweep("plain", path, **options)["value"], expected["value"])
    plain = xr.open_zarr(path, consolidated=False)
    xr.testing.assert_equal(plain["mine"], mine)
    assert plain.attrs["note"] == "kept"


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("copied", [True, False])
def test_labels_of_zero_survive_an_added_variable(tmp_path, copied):
    def model(fire, **_):
        return forest(fire)

    expected = sweep("plain", tmp_path, model=model, fire=0, flag=[False], kind=[""]).load()
    if not copied:  # as release 0.2 made it
        (tmp_path / stamp.COPY).unlink()
        file = tmp_path / "fire/zarr.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"fill_value": 0}))
    before = store.read(tmp_path).load()
    before["value"].rename("mine").to_zarr(tmp_path, mode="a")
    xr.testing.assert_equal(store.read(tmp_path), before)
    again = sweep("plain", tmp_path, model=model, fire=0, flag=[False], kind=[""])
    xr.testing.assert_equal(again, expected)
