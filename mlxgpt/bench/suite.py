"""Runs the benchmark areas, each a module here with `measure(quick)`, into one report."""

import gc
import importlib
import os
import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from importlib import metadata
from typing import Any

import mlx.core as mx

from mlxgpt import __version__, machine
from mlxgpt.errors import InputError

AREAS = ("kernels", "train", "finetune", "generate", "serve", "tui")
REPORT_FORMAT = 1


def run_benchmarks(
    areas: Sequence[str], quick: bool, on_row: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    """An area that fails is listed under `failures`, and keeps the rows that it had given."""
    if unknown := [area for area in areas if area not in AREAS]:
        raise InputError(f"there is no {unknown[0]!r} benchmark; choose from {', '.join(AREAS)}")
    results, failures = [], {}
    for area in areas or AREAS:
        try:
            with machine.keep_awake(), redirect_stdout(sys.stderr):  # Peers print as they work.
                for row in importlib.import_module(f"mlxgpt.bench.{area}").measure(quick):
                    results.append({"area": area, **row.report()})
                    on_row(results[-1])
        except Exception as error:
            failures[area] = f"{type(error).__name__}: {error}"
        gc.collect()
        mx.clear_cache()
    header = {"format": REPORT_FORMAT, "machine": describe_machine(), "quick": quick}
    return {**header, "results": results, "failures": failures}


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
