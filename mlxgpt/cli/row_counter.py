"""Progress through a known number of rows or answers."""

import time
from typing import Self

from mlxgpt.cli.output import seconds_between_updates, stderr
from mlxgpt.terminal import format_duration


class RowCounter:
    """A live line in a terminal, and a plain one now and then anywhere else."""

    def __init__(self, at_first: str, unit: str) -> None:
        self.status, self._unit = stderr.status(at_first), unit
        self._first: tuple[int, float] | None = None
        self._previous: tuple[int, float] | None = None
        self._next_update = 0.0

    def __enter__(self) -> Self:
        self.status.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.status.stop()

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        before, started = self._first = self._first or (done, now)
        # A batch's rows arrive together, so the rate goes by those before this one.
        (reached, at), self._previous = self._previous or self._first, (done, now)
        if now < self._next_update:
            return
        self._next_update = now + seconds_between_updates(stderr.is_terminal)
        line = f"{self._unit} {done:,}/{total:,}"
        if reached > before and at - started > 1:
            rate = (reached - before) / (at - started)
            line += f"  {rate:,.1f} {self._unit}s/s  {format_duration((total - done) / rate)} left"
        self.status.update(line) if stderr.is_terminal else stderr.print(line)
