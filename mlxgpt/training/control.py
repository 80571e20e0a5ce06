"""What the world outside asks of a run between steps, agreed on by every rank."""

import time
from typing import NamedTuple

from mlxgpt.runs.control import take_requests
from mlxgpt.runs.folder import Run
from mlxgpt.training.signals import StopSignals
from mlxgpt.training.team import Team

POLL_SECONDS = 0.1


class Wishes(NamedTuple):
    stop: bool
    save: bool
    pause: bool
    seconds: float  # The leader's training time, which every rank's schedule follows.


class Control:
    def __init__(self, run: Run, team: Team, signals: StopSignals) -> None:
        self._run, self._team, self._signals = run, team, signals
        self._stop = self._save = self._pause = False
        self._next_poll = 0.0

    def wishes(self, seconds: float) -> Wishes:
        """A wish to save is told once; the others last."""
        if time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + POLL_SECONDS
            for request in take_requests(self._run):
                self._stop |= request == "stop"
                self._save |= request == "save"
                self._pause = {"pause": True, "continue": False}.get(request, self._pause)
        stop, save, pause, seconds = self._team.add_up(
            self._stop or bool(self._signals.received),
            self._save,
            self._pause,
            seconds * self._team.leads,
        )
        self._save = False
        return Wishes(bool(stop), bool(save), bool(pause), seconds)

    def signalled(self) -> bool:
        return bool(self._team.add_up(self._signals.received)[0])
