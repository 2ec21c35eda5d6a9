"""Run the benchmarks, each section in a process of its own, and print Markdown tables."""

import argparse
import importlib
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.report import Report

SECTIONS = [
    *("training", "scans", "loaders", "startup", "devices", "disk", "views", "images"),
    *("records", "remote", "precompute", "chunks", "growth", "series", "tokens", "sequences"),
    *("mixtures", "episodes", "poisson", "replay", "recipes", "feed"),
]


def describe_machine():
    import jax

    cpu = platform.processor()
    if Path("/proc/cpuinfo").exists():
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next((line.split(":")[1].strip() for line in lines if "model name" in line), cpu)
    return (
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, Python "
        f"{platform.python_version()}, {os.cpu_count()} cores of {cpu}"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--rounds", type=int, default=7, help="timed rounds for each figure")
    parser.add_argument("--limit", type=float, default=1.0, help="seconds for a loader's round")
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks the data, for a dry run")
    parser.add_argument("--lengths", help="a text file of sequence lengths, one to a line")
    parser.add_argument("--scratch", help="a folder on a real disk, with 25 GB free")
    parser.add_argument("--fashion-mnist", help="the folder of its IDX files")
    parser.add_argument("--molecule-sizes", help="a text file of atoms and edges, a pair to a line")
    parser.add_argument("--tokenizer", help="a tokenizer.json, such as GPT-2's")
    parser.add_argument(
        "--flax", help="a checkout of Flax, whose examples are peers of the recipes"
    )
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")

    if options.child:
        section, path = options.child.split(":", 1)
        report = Report()
        importlib.import_module(f"benchmarks.{section}").run(options, report)
        Path(path).write_text(json.dumps({"machine": describe_machine(), "ratios": report.ratios}))
        return

    total = Report()
    with tempfile.TemporaryDirectory() as folder:
        for section in options.sections or SECTIONS:
            path = Path(folder) / section
            command = [
                sys.executable,
                "-m",
                "benchmarks",
                *sys.argv[1:],
                f"--child={section}:{path}",
            ]
            devices = "4" if section == "devices" else "1"
            quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
            subprocess.run(
                command, check=True, env=quiet | os.environ | {"JAX_NUM_CPU_DEVICES": devices}
            )
            result = json.loads(path.read_text())
            total.ratios += result["ratios"]
    total.table(result["machine"], ["Measure", "Result", "Target", "Met"], total.ratios)


if __name__ == "__main__":
    main()
