"""A run's events on standard error: a live bar in a terminal, plain lines anywhere else."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from mlxgpt.cli.output import seconds_between_updates, stderr
from mlxgpt.cli.training_report import report
from mlxgpt.runs.events import (
    ANSWER_PREFIX,
    REWARD,
    Event,
    Finished,
    Notice,
    Paused,
    Progress,
    Sample,
    Started,
    Validation,
)
from mlxgpt.runs.history import History, Point
from mlxgpt.terminal import format_bytes, format_count, format_duration, printable
from mlxgpt.tui.widgets.plot import Canvas, Scale

if TYPE_CHECKING:
    from mlxgpt.training.job import Result

_ENDINGS = {
    "done": "Finished",
    "target": "Reached the target loss",
    "no_gain": "Validation loss stopped improving",
    "stopped": "Stopped and saved",
}
_SHARE_WORTH_TELLING = 0.9  # Of the tokens. A run that computed more than that saved too little.


def run_and_report(job: Callable[..., "Result"], json: bool) -> None:
    """`job` takes `on_event`, as `train`, `finetune` and `resume` do."""
    with ProgressDisplay() as on_event:
        result = job(on_event=on_event)
    report(result, json)


class ProgressDisplay:
    """`with ProgressDisplay() as on_event:`. It draws in the caller's thread, rate-limited."""

    def __init__(self, console: Console = stderr) -> None:
        self._console = console
        self._history = History()
        self._live = Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        self._next_update = 0.0

    def __enter__(self) -> Callable[[Event], None]:
        return self._show

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._live.stop()

    def _show(self, event: Event) -> None:
        self._history.add(event)
        try:
            if isinstance(event, Progress):
                self._update(event)
            elif isinstance(event, Finished):
                self._live.stop()
                self._print_curve()
            if line := _describe(event):
                self._console.print(line, soft_wrap=True)
        except OSError:  # The terminal closed; the run still has to save.
            self._console.quiet = True

    def _update(self, event: Progress) -> None:
        if time.monotonic() < self._next_update:
            return
        started = self._history.started
        total = f"/{started.total_steps:,}" if started and started.total_steps else ""
        agreed = event.metrics.get("preference_accuracy")
        accuracy = "" if agreed is None else f"accuracy {agreed:.0%}  "
        quality = _rewards(event.metrics) or f"loss {event.loss:.3f}"
        figures = (
            f"step {event.step:,}{total}  {quality}  {accuracy}"
            f"{format_count(event.tokens_per_second)} tok/s  {format_bytes(event.memory_bytes)}  "
            f"{format_duration(event.seconds_left)} left"
        )
        if self._console.is_interactive:
            self._live.update(_bar(event.fraction, figures))
            self._live.start()
            self._live.refresh()
        else:
            self._console.print(figures, soft_wrap=True)
        self._next_update = time.monotonic() + seconds_between_updates(self._console.is_interactive)

    def _print_curve(self) -> None:
        series, name = self._history.series, self._history.main_series
        if len(series.get(name, [])) > 1 and self._console.encoding.startswith("utf"):
            source, width = self._history.validation_source, self._console.width
            held_out = series.get(f"val_{name}", [])
            self._console.print(loss_curve(series[name], held_out, width, source, name))


def _rewards(metrics: dict[str, float]) -> str:
    """In place of the loss, for a run that has them."""
    if REWARD not in metrics:
        return ""
    return f"reward {metrics[REWARD]:.3f}  {metrics['tokens_per_answer']:.0f} tokens per answer"


def _bar(fraction: float, figures: str) -> RenderableType:
    row = Table.grid(padding=(0, 1), expand=True)
    row.add_column(ratio=1)
    row.add_column(no_wrap=True)
    row.add_row(ProgressBar(total=1, completed=fraction, complete_style="cyan"), figures)
    return row


def _describe(event: Event) -> Text | None:
    """Failures are left to the command, which reports each once."""
    match event:
        case Started():
            return Text.assemble((printable(event.description), "bold"), "\n", _plan(event))
        case Validation():
            accuracy = f"{event.accuracy_name} {event.accuracy:.1%}"
            quality = _rewards(event.metrics) or f"loss {event.loss:.3f}"
            figures = f"{event.source} {quality}  {accuracy}"
            for name, value in event.metrics.items():
                if name.startswith(ANSWER_PREFIX):
                    figures += f"  {printable(name).replace('_', ' ')} {value:.1%}"
            return Text(f"step {event.step:,}  {figures}{'  (best)' if event.best else ''}")
        case Sample():
            heading = (f"Sample at step {event.step:,}\n", "dim")
            prompt = printable(event.prompt) + "\n" * event.is_answer
            return Text.assemble(heading, (prompt, "bold"), printable(event.text))
        case Notice():
            return Text(f"note: {printable(event.text)}")
        case Paused():
            return Text(f"{'Paused' if event.paused else 'Continuing'} at step {event.step:,}")
        case Finished():
            return Text(_result(event), "bold")
    return None


def _plan(event: Started) -> str:
    size = f"{format_count(event.parameters)} parameters"
    if event.trainable_parameters != event.parameters:
        size += f" ({format_count(event.trainable_parameters)} trained)"
    needed, limit = map(format_bytes, (event.estimated_memory_bytes, event.memory_limit_bytes))
    resumed = f", resuming at step {event.step:,}" if event.step else ""
    return f"{size}, about {needed} of {limit} memory on {event.device}{resumed}"


def _result(event: Finished) -> str:
    result = (
        f"{_ENDINGS.get(event.reason, 'Finished')} at step {event.step:,}: "
        f"{format_count(event.tokens)} tokens in {format_duration(event.train_seconds)}"
    )
    if 0 < event.computed_tokens <= _SHARE_WORTH_TELLING * event.tokens:
        result += f" (shared prefixes left {format_count(event.computed_tokens)} to compute)"
    if REWARD in event.metrics:
        result += f", reward {event.metrics[REWARD]:.3f} on all held-out data"
    elif event.val_loss is not None:
        result += f", validation loss {event.val_loss:.3f} on all held-out data"
    if event.best_step not in (None, event.step):
        result += f" (weights from step {event.best_step:,})"
    return result


_ROWS = 8


def loss_curve(
    training: list[Point],
    validation: list[Point],
    width: int,
    source: str = "validation",
    name: str = "loss",
) -> Text:
    steps, losses = zip(*training, *validation, strict=True)
    columns = max(10, min(width, 100) - 10)
    canvas = Canvas(columns, _ROWS, Scale.covering(steps), Scale.covering(losses))
    canvas.line(training, "cyan")
    canvas.mark(validation, "o", "bold yellow")

    labels = {0: f"{canvas.y.high:.3g}", _ROWS - 1: f"{canvas.y.low:.3g}"}
    chart = Text(no_wrap=True)
    for number, cells in enumerate(canvas.rows):
        chart.append(f"{labels.get(number, ''):>7} │", "dim")
        for column in range(max(cells, default=-1) + 1):
            chart.append(*cells.get(column, (" ", "")))
        chart.append("\n")
    legend = f"training {name}" + (f", o {source}" if validation else "")
    return chart.append(f"{'':9}{legend}, steps {min(steps):,} to {max(steps):,}", "dim")
