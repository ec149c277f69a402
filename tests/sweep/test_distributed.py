"""Sweeps over several devices and several processes. Run as a script, this file is one of them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import softdp
from softdp import problems

ALPHAS, DISCOUNTS = np.linspace(0, 2, 11), np.linspace(0.5, 0.95, 5)


def launch(devices, *jobs):
    env = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_X64": "1",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # compiles faster
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    running = [subprocess.Popen([sys.executable, __file__, *map(str, j)], env=env) for j in jobs]
    try:
        assert [process.wait(180) for process in running] == [0] * len(jobs)
    finally:
        for process in running:
            process.kill()


def test_forced_host_devices(tmp_path):
    launch(4, [tmp_path])
    expected = softdp.solve(problems.forest(discount=DISCOUNTS), ALPHAS[:, None]).value
    np.testing.assert_allclose(np.load(tmp_path / "alpha.npy"), expected[:, -1], rtol=1e-9)
    np.testing.assert_allclose(np.load(tmp_path / "discount.npy"), expected[3], rtol=1e-9)


def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch(2, [tmp_path, port, 0], [tmp_path, port, 1])
    expected = softdp.solve(problems.forest(discount=DISCOUNTS), ALPHAS[:, None]).value[:, -1]
    for process in range(2):
        np.testing.assert_allclose(np.load(tmp_path / f"{process}.npy"), [expected] * 3, rtol=1e-9)


def on_devices(folder):
    from softdp._sweep import hosts

    gather, shards = hosts.gather, []
    hosts.gather = lambda out: shards.append(out["value"].addressable_shards) or gather(out)
    mdp = problems.forest(discount=DISCOUNTS[-1])
    np.save(folder / "alpha.npy", softdp.sweep(mdp, alpha=ALPHAS)["value"])
    np.save(
        folder / "discount.npy", softdp.sweep(mdp, alpha=ALPHAS[3], discount=DISCOUNTS)["value"]
    )
    shapes = [[shard.data.shape for shard in chunk] for chunk in shards]
    assert shapes == [[(3, 3)] * 4, [(1, 2, 3)] * 4]


def on_hosts(folder, port, process):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    assert jax.device_count() == 4
    mdp = problems.forest(discount=DISCOUNTS[-1])
    stores = [None, folder / "s", folder / "s"]
    results = [softdp.sweep(mdp, alpha=ALPHAS, chunk=6, store=store)["value"] for store in stores]
    np.save(folder / f"{process}.npy", results)
    with pytest.raises(ValueError, match="another tolerance"):
        softdp.sweep(mdp, alpha=ALPHAS, tol=1e-3, store=folder / "s")
    with pytest.raises(ValueError, match="same model"):
        softdp.sweep(problems.forest(fire=process / 2), alpha=ALPHAS)


if __name__ == "__main__":
    (on_hosts if sys.argv[2:] else on_devices)(Path(sys.argv[1]), *map(int, sys.argv[2:]))
