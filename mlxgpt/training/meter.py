"""Collects steps' results one step late, so that the device always has the next one to work on."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean

import mlx.core as mx

from mlxgpt.device import machine
from mlxgpt.errors import MlxgptError
from mlxgpt.runs.events import Progress

_SECONDS_PER_REPORT = 0.5
_LEAST_REPORTS = 200  # So that a short, fast run still draws a curve.


@dataclass(frozen=True)
class StartedStep:
    step: int
    tokens: int
    learning_rate: float
    loss: mx.array
    grad_norm: mx.array
    metrics: Mapping[str, mx.array | float]


def diverged(step: int) -> MlxgptError:
    return MlxgptError(
        f"Training diverged at step {step}: the loss or its gradient is not finite. Nothing from "
        "that step on was saved. Train again with a lower --learning-rate."
    )


class Meter:
    """`seconds` counts only time spent in steps, without the compiling that precedes the first."""

    def __init__(self, tokens: int, seconds: float, fraction: float) -> None:
        self.tokens, self.seconds = tokens, seconds
        self.compile_seconds = 0.0
        self._compiles = machine.backend() != "cpu"
        self._running: deque[StartedStep] = deque()
        self._finished: list[StartedStep] = []
        self._clock: float | None = None
        self._queueing_seconds = 0.0  # Of the newest step.
        self._reports = deque([(tokens, seconds, fraction)], maxlen=40)

    def start_clock(self) -> None:
        self._clock = self._clock or time.perf_counter()

    def add(self, started: StartedStep) -> None:
        self._queueing_seconds = time.perf_counter() - self._clock if self._clock else 0.0
        if self._compiles and self._clock:  # Kernels compile as a step is queued, before it runs.
            self.compile_seconds, self._queueing_seconds = self._queueing_seconds, 0.0
            self._clock, self._compiles = self._clock + self.compile_seconds, False
        self._running.append(started)
        # A CPU runs a long step while it is queued, so waiting costs little and shows it sooner.
        is_run = machine.backend() == "cpu" and self._queueing_seconds >= _SECONDS_PER_REPORT
        self._wait(leave=0 if is_run else 1)

    def stop_clock(self) -> None:
        """Waits for every step, so that nothing is evaluated or saved past a diverged one."""
        self._wait(leave=0)
        self._clock = None

    def report(self, fraction_at: Callable[[int, float], float]) -> Progress | None:
        """The steps finished since the last report, if one is due or the clock is stopped.

        `fraction_at` says how much of the run is done at a step and a time.
        """
        if not self._finished:
            return None
        # Queueing a step may run most of it, so that time counts once the step is reported.
        seconds = self.seconds - (self._queueing_seconds if self._running else 0.0)
        fraction = fraction_at(self._finished[-1].step, seconds)
        _, last_seconds, last_fraction = self._reports[-1]
        due = seconds - last_seconds >= _SECONDS_PER_REPORT or self._clock is None
        if not (due or fraction - last_fraction >= 1 / _LEAST_REPORTS):
            return None
        steps, self._finished = self._finished, []
        # The first steps are slow while buffers and caches fill, so later rates start after them.
        is_first = len(self._reports) == 1
        since_tokens, since_seconds, since_fraction = self._reports[not is_first]
        self._reports.append((self.tokens, seconds, fraction))
        # The first step's queueing may have counted as compiling. Then the next one's stands in.
        until = self.seconds if is_first and self.compile_seconds else seconds
        taken = max(until - since_seconds, 1e-9)
        return Progress(
            step=steps[-1].step,
            loss=fmean(float(step.loss) for step in steps),
            learning_rate=steps[-1].learning_rate,
            grad_norm=fmean(float(step.grad_norm) for step in steps),
            tokens=self.tokens,
            tokens_per_second=(self.tokens - since_tokens) / taken,
            memory_bytes=mx.get_peak_memory(),
            fraction=fraction,
            seconds=seconds,
            seconds_left=(1 - fraction) * taken / max(fraction - since_fraction, 1e-9),
            metrics={
                name: fmean(float(s.metrics[name]) for s in steps) for name in steps[0].metrics
            },
        )

    def _wait(self, leave: int) -> None:
        while len(self._running) > leave:
            step = self._running.popleft()
            if not math.isfinite(float(step.loss) + float(step.grad_norm)):
                raise diverged(step.step)
            self.tokens += step.tokens
            self._finished.append(step)
        if self._clock is not None:
            now = time.perf_counter()
            self.seconds, self._clock = self.seconds + now - self._clock, now
