"""The two lines at the top of the Train screen: which run, and how far it has come."""

from collections.abc import Iterable

from mlxgpt.runs.events import Finished
from mlxgpt.terminal import format_duration, one_line
from mlxgpt.tui.following import RunView
from mlxgpt.tui.widgets.painted import Line, Painted
from mlxgpt.tui.widgets.status import STATUS_LOOKS, status_span

_ENDINGS = {
    "done": "finished in",
    "target": "reached its target in",
    "no_gain": "stopped improving after",
    "stopped": "stopped and saved after",
}


def bar(fraction: float, width: int, colour: str) -> Line:
    full = round(min(max(fraction, 0), 1) * width)
    return [("━" * full, colour), ("─" * (width - full), "border-blurred")]


class RunPanel(Painted):
    """Draws one run."""

    def __init__(self) -> None:
        super().__init__()
        self._view: RunView | None = None

    def show(self, view: RunView) -> None:
        self._view = view
        self.repaint()


class RunProgress(RunPanel):
    def paint(self, width: int, height: int) -> Iterable[Line]:
        if not (view := self._view):
            return
        summary, progress = view.summary, view.history.progress
        status, colour = status_span(summary.status)
        yield [
            (f"{one_line(summary.name)}  ", "bold"),
            (status, f"bold {colour}"),
            (f"  {one_line(summary.description)}", "foreground-muted"),
        ]
        fraction = 1 if summary.status == "done" else progress.fraction if progress else 0
        steps = f"{summary.step:,}" + (f" / {summary.total_steps:,}" if summary.total_steps else "")
        percent, words = f" {fraction:4.0%}", f"  step {steps}{_timing(view)}"
        room = max(10, width - max(len(percent + words), 42))
        yield [
            *bar(fraction, room, STATUS_LOOKS[summary.status][1]),
            (percent, "bold"),
            (words, "foreground-muted"),
        ]


def _timing(view: RunView) -> str:
    outcome, progress = view.history.outcome, view.history.progress
    if view.summary.status == "starting":
        return " · getting ready"
    if isinstance(outcome, Finished):
        return f" · {_ENDINGS[outcome.reason]} {format_duration(outcome.train_seconds)}"
    return f" · {format_duration(progress.seconds_left)} left" if progress and view.is_live else ""
