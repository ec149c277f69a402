"""Run softdp beside its peers, check every answer, and print the times."""

import argparse
import dataclasses
import importlib
import json
import os
import platform
import traceback
from pathlib import Path

import jax

from benchmarks.harness import Setting, summary

SETTINGS = [Setting(1.1, 101), Setting(0.65, 102), Setting(1.45, 103)]  # nothing was tuned on them
VARIED = ["engine", "sweeps", "policies", "gradients"]
SUITES = [
    *VARIED,
    "undiscounted",
    "objectives",
    "scale",
    "events",
    "environments",
    "continuous",
    "large",
    "interfaces",
    "features",
    "round_trips",
    "accelerator",
]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    parser.add_argument("--json", type=Path, help="also write the results to this new file")
    parser.add_argument(
        "--setting",
        type=Setting.parse,
        action="append",
        metavar="SIZE:SEED",
        help="a factor on the number of states, and a seed; may be repeated; by default three",
    )
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    if args.json and args.json.exists():
        parser.error(f"{args.json} exists")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # subprocesses share the GPU
    jax.config.update("jax_enable_x64", True)
    device = jax.devices()[0]
    scale = "tiny" if args.tiny else "cpu" if device.platform == "cpu" else "gpu"
    machine = f"{device.device_kind}, {os.cpu_count()} cores, {platform.machine()}"
    report = {"machine": machine, "jax": jax.__version__, "scale": scale, "rows": [], "failed": []}
    print(f"{machine}, JAX {jax.__version__}, float64")
    for name in args.suites or SUITES:
        print(f"\n{name}", flush=True)
        try:
            suite, runs = importlib.import_module(f"benchmarks.{name}").suite, []
            settings = args.setting or SETTINGS[: 1 if args.tiny else None]
            for extra in [(setting,) for setting in settings] if name in VARIED else [()]:
                runs.append([])
                for row in suite(scale, *extra):
                    if args.tiny:  # targets and shares mean nothing at this size
                        row = dataclasses.replace(row, target=None, notes={})
                    print(f"  {row}", flush=True)
                    report["rows"].append({"suite": name, **dataclasses.asdict(row)})
                    runs[-1].append(row)
                jax.clear_caches()
            if len(runs) > 1:
                print(f"  over {len(runs)} settings, named by the first:")
                print(*(f"    {summary(rows)}" for rows in zip(*runs, strict=True)), sep="\n")
        except Exception:  # a wrong answer fails the run, but the other suites still report
            traceback.print_exc()
            report["failed"].append(name)
        if args.json:
            args.json.write_text(json.dumps(report, indent=1, default=float))
    return bool(report["failed"])


if __name__ == "__main__":
    raise SystemExit(main())
