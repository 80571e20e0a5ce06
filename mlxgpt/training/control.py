"""What the world outside asks of a run between steps, agreed on by every rank."""

import time
from typing import NamedTuple

from mlxgpt.runs.control import take_requests
from mlxgpt.runs.folder import Run
from mlxgpt.training.cluster import Cluster
from mlxgpt.training.signals import StopSignals

POLL_SECONDS = 0.1


class Wishes(NamedTuple):
    stop: bool
    save: bool
    pause: bool
    seconds: float  # The leader's training time, which every rank's schedule follows.


class Control:
    def __init__(self, run: Run, cluster: Cluster, signals: StopSignals) -> None:
        self._run, self._cluster, self._signals = run, cluster, signals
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
        stop, save, pause, seconds = self._cluster.add_up(
            self._stop or bool(self._signals.received),
            self._save,
            self._pause,
            seconds * self._cluster.leads,
        )
        self._save = False
        return Wishes(bool(stop), bool(save), bool(pause), seconds)

    def signalled(self) -> bool:
        return bool(self._cluster.add_up(self._signals.received)[0])
