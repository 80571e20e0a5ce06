"""Runs the benchmark areas, each a module here with `measure(quick)`, into one report."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

from mlxgpt import __version__
from mlxgpt.device import machine
from mlxgpt.errors import InputError, MlxgptError
from mlxgpt.notices import notice

_TRAINING = ("kernels", "train", "finetune", "objectives")
_USING = ("generate", "decode", "predict", "serve", "tui")
AREAS = {area: f"mlxgpt.bench.{area}" for area in (*_TRAINING, *_USING)}
REPORT_FORMAT = 1


def run_benchmarks(
    areas: Sequence[str], quick: bool, on_row: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    """An area that fails is listed under `failures`, and keeps the rows that it had given."""
    if unknown := [area for area in areas if area not in AREAS]:
        raise InputError(f"there is no {unknown[0]!r} benchmark; choose from {', '.join(AREAS)}")
    results, failures = [], {}
    with machine.keep_awake():
        for area in areas or AREAS:
            try:
                for row in _measure_apart(AREAS[area], quick):
                    results.append({"area": area, **row})
                    on_row(results[-1])
                if not any(row["area"] == area for row in results):
                    notice(f"The {area} benchmark is left out: it needs a GPU with room for it.")
            except MlxgptError as error:
                failures[area] = str(error)
    header = {"format": REPORT_FORMAT, "machine": describe_machine(), "quick": quick}
    return {**header, "results": results, "failures": failures}


def _measure_apart(module: str, quick: bool) -> Iterator[dict[str, Any]]:
    """In its own process, so that neither a crash nor MLX's settings reach the next area."""
    command = [sys.executable, "-P", "-m", "mlxgpt.bench.child", module, json.dumps(quick)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout
        for line in child.stdout:
            row = json.loads(line)
            if "failure" in row:
                raise MlxgptError(row["failure"])
            yield row
    if child.returncode:
        raise MlxgptError(f"its process ended with status {child.returncode}")


def describe_machine() -> dict[str, Any]:
    """Nothing here identifies the owner: reports are pasted in public."""
    versions = {"mlxgpt": __version__, "python": platform.python_version()}
    for package in ("mlx", "mlx-lm"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    macos = platform.mac_ver()[0]
    return {
        "device": machine.device_name(),
        "backend": machine.backend(),
        "memory_limit_bytes": machine.memory_limit(),
        "cpu_cores": os.cpu_count(),
        "system": f"{f'macOS {macos}' if macos else platform.system()} {platform.machine()}",
        "versions": versions,
    }
