"""Checks and times the kernels on this chip, and stores which of them `auto` should take."""

import statistics
from dataclasses import dataclass

from mlxgpt import machine
from mlxgpt.bench.kernels import Case, cases, microseconds
from mlxgpt.metal.dispatch import timing_key
from mlxgpt.metal.selfcheck import check
from mlxgpt.metal.verdicts import Verdicts

_BATCH = 16
_REPEATS = 9


@dataclass(frozen=True)
class KernelReport:
    kernel: str
    work: str
    error: float | None
    failure: str | None
    custom_microseconds: float | None
    builtin_microseconds: float
    auto_takes: str


def tune_kernels() -> list[KernelReport]:
    """Earlier verdicts are forgotten, so each variant is checked again when it is next used."""
    if machine.backend() == "cpu":
        return []
    reports, verdicts = [], Verdicts()
    for case in cases(_BATCH):
        reports.append(report := _examine(case))
        if not report.failure:
            verdicts.wins[timing_key(case.operation, case.work)] = report.auto_takes == "custom"
    verdicts.save()
    return reports


def _examine(case: Case) -> KernelReport:
    verdict = check(case.operation)
    ways = ("builtin",) if verdict.failure else ("builtin", "custom")
    times = microseconds(case, ways, _REPEATS)
    medians = {way: statistics.median(times[way]) for way in ways}
    return KernelReport(
        kernel=case.operation.name,
        work=case.label,
        error=verdict.error,
        failure=verdict.failure,
        custom_microseconds=medians.get("custom"),
        builtin_microseconds=medians["builtin"],
        auto_takes=min(ways, key=medians.__getitem__),
    )
