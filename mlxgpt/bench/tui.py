"""The terminal app, timed from outside: the real command, in a pseudo-terminal."""

import fcntl
import math
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from mlxgpt.bench.harness import Measurement
from mlxgpt.errors import MlxgptError
from mlxgpt.runs.control import request
from mlxgpt.runs.encoding import encode_line
from mlxgpt.runs.events import Finished, Progress, Saved, Started
from mlxgpt.runs.folder import Run, RunRecord
from mlxgpt.runs.launch import launch, launch_error
from mlxgpt.runs.log import EventWriter, HistoryReader
from mlxgpt.scores.report import Answer, Report, Row
from mlxgpt.scores.summary import summarized_by

_COLUMNS, _ROWS = 200, 50
_PATIENCE_SECONDS = 180
# As its controlling terminal, so that the app is hung up on if the benchmark is killed.
_ON_THE_TERMINAL = "import os; os.login_tty(0); from mlxgpt.__main__ import start; start()"
_TURN_SECONDS = 2
_SCORED_ROWS = 10_000
_KEY_PAUSE = 0.13  # Out of step with the app's timers, so that some keys land on a redraw.


class Terminal:
    """`mlxgpt ARGS` on a terminal, in `folder`, which also takes the app's own files."""

    def __init__(self, folder: Path, *args: str) -> None:
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", _ROWS, _COLUMNS, 0, 0))
        self._shown, self._changed = bytearray(), threading.Condition()
        self._acted = time.perf_counter()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _ON_THE_TERMINAL, *args],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            cwd=folder,
            env=os.environ | {"TERM": "xterm-256color", "XDG_DATA_HOME": str(folder)},
        )
        os.close(theirs)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self) -> "Terminal":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self._reader.join()
        os.close(self._ours)

    def _read(self) -> None:
        with suppress(OSError):  # Linux's way of saying that the other end has closed.
            while self.process.poll() is None:
                if select.select([self._ours], [], [], 0.1)[0]:
                    output = os.read(self._ours, 2**16)
                    with self._changed:
                        self._shown += output
                        self._changed.notify()

    def press(self, keys: str) -> None:
        with self._changed:
            self._shown.clear()
        self._acted = time.perf_counter()
        os.write(self._ours, keys.encode())

    def wait_for(self, text: str) -> float:
        """Seconds from the start, or from the last key, until the text was written."""
        with self._changed:
            if not self._changed.wait_for(lambda: text.encode() in self._shown, _PATIENCE_SECONDS):
                raise MlxgptError(f"The app never showed {text!r}: {bytes(self._shown[-300:])!r}")
        return time.perf_counter() - self._acted

    def memory(self) -> int:
        command = ["ps", "-o", "rss=", "-p", str(self.process.pid)]
        return 1024 * int(subprocess.run(command, capture_output=True, check=True).stdout)


def measure(quick: bool) -> Iterator[Measurement]:
    repeats, keys = (2, 10) if quick else (5, 50)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        opens = [_open(folder, "Train the demo model") for _ in range(1 + repeats)]
        yield Measurement("Start to first paint", "s", [seconds for seconds, _ in opens[1:]])
        for events in (10_000, 50_000 if quick else 1_000_000):
            run = _long_run(folder / f"long-{events}", events)
            opens = [_open(folder, "training", str(run.path)) for _ in range(repeats)]
            seconds, memory = zip(*opens, strict=True)
            yield Measurement(f"Start to the curve of {events:,} events", "s", seconds)
            yield Measurement(f"Memory with {events:,} events open", "bytes", memory)
        yield from _results(
            folder, write_scored_run(folder / "scored", _SCORED_ROWS), repeats, keys
        )
        with live_run(folder / "live") as run, Terminal(folder, "tui", str(run.path)) as app:
            app.wait_for("training")
            yield _delays("Key to chart redrawn, while training", _toggles(app, keys))
            yield _cost_of_watching(app, run, 3 * repeats)
            yield typing_while_generating(app, run, keys)


def _delays(name: str, milliseconds: list[float]) -> Measurement:
    return Measurement(name, "ms", milliseconds, note=f"slowest {max(milliseconds):.0f} ms")


def _open(folder: Path, text: str, *args: str) -> tuple[float, int]:
    with Terminal(folder, "tui", *args) as app:
        return app.wait_for(text), app.memory()


def _long_run(path: Path, steps: int) -> Run:
    run = Run.create(path, RunRecord(kind="train"))
    with run.events_path.open("wb") as file:
        file.write(encode_line(Started(0, steps, "", 1, 1, 1, 1, "")))
        for step in range(1, steps + 1):
            loss = 1 + 4 / step**0.2 + 0.1 * math.sin(step * step)
            file.write(encode_line(Progress(step, loss, 0.01, loss, step, 1, 1, 1, step, 0)))
    HistoryReader(run)  # Leaves the summary that a trainer keeps up to date as it writes.
    return run


def write_scored_run(path: Path, rows: int) -> Run:
    """A finished fine-tune with made-up answers, and no model."""
    run = Run.create(path, RunRecord(kind="finetune"))
    write = EventWriter(run)
    write(Started(0, 1, "Made-up sums", 1, 1, 1, 1, ""))
    write(Saved(1))
    write(Finished(1, "done", 1, None, None, 1, 1, ""))

    def row(number: int) -> Row:
        prompt = [{"role": "user", "content": f"What is twice {number}?"}]
        before, after = (
            Answer(f"It is {2 * number + wrong}.", "stop", scores={"exact_match": 1 - wrong})
            for wrong in (number % 2, int(number % 7 == 3))
        )
        return Row("", prompt, f"It is {2 * number}.", 8, before, after)

    report = Report(main_metric="exact_match", total=rows, rows=list(map(row, range(rows))))
    summarized_by(replace(report, step=1, held_out=True), ["exact_match"]).write(run.scores_path)
    return run


def _results(folder: Path, run: Run, repeats: int, keys: int) -> Iterator[Measurement]:
    name, paints, opens, delays = f"{_SCORED_ROWS:,} rows of results", [], [], []
    for _ in range(repeats):
        with Terminal(folder, "tui", str(run.path)) as app:
            paints.append(app.wait_for("Results"))
            app.wait_for("Trained")
            app.press("v")
            opens.append(app.wait_for("Question 1 of"))
            for number in range(2, 2 + keys // repeats):
                time.sleep(_KEY_PAUSE)
                app.press("\x1b[B")
                delays.append(1000 * app.wait_for(f"Question {number} of"))
    yield Measurement(f"Start to first paint, with {name}", "s", paints)
    yield Measurement(f"Key to {name} opened", "s", opens)
    yield _delays(f"Key to the next of {name}", delays)


@contextmanager
def live_run(path: Path) -> Iterator[Run]:
    """The tiny preset on the built-in text, from its first checkpoint on."""
    flags = ["--preset=tiny", "--minutes=5", "--eval-every=10000000", "--save-every=10000000"]
    run, process = Run(path), launch(["train", *flags, f"--out={path}"], path)
    try:
        while (reader := HistoryReader(run)).history.saved_step is None:
            if process.poll() is not None:
                raise MlxgptError(f"Training failed: {launch_error(path)}")
            if reader.history.progress:
                request(run, "save")
            time.sleep(0.5)
        yield run
    finally:
        process.kill()
        process.wait()


def _toggles(app: Terminal, count: int) -> list[float]:
    """Switches the loss axis between log and linear, which redraws the whole chart."""
    delays = []
    for index in range(count):
        time.sleep(_KEY_PAUSE)
        app.press("l")
        delays.append(1000 * app.wait_for(" linear " if index % 2 else " log "))
    return delays


def _cost_of_watching(app: Terminal, run: Run, repeats: int) -> Measurement:
    """One run's speed, with the app suspended and running by turns."""
    reader = HistoryReader(run)
    speeds: dict[int, list[float]] = {signal.SIGSTOP: [], signal.SIGCONT: []}
    for _ in range(repeats):
        for state, measured in speeds.items():
            app.process.send_signal(state)
            reader.refresh()
            before = reader.history.progress
            while reader.history.progress is before:
                time.sleep(_TURN_SECONDS)
                reader.refresh()
            after = reader.history.progress
            assert before and after
            measured.append((after.tokens - before.tokens) / (after.seconds - before.seconds))
    watched, alone = speeds[signal.SIGCONT], speeds[signal.SIGSTOP]
    return Measurement("Training while watched", "tokens/s", watched, "unwatched", alone)


def typing_while_generating(app: Terminal, run: Run, count: int) -> Measurement:
    """`app` shows `run`, which is a `live_run`."""
    request(run, "pause")
    app.press("c")
    app.wait_for("(latest)")
    # To the temperature and the length and back, so that the answer outlasts the typing.
    for keys in (*["\t"] * 3, "0.5", "\t", "1000000", *["\x1b[Z"] * 4):
        app.press(keys)
        time.sleep(0.5)
    app.press("The\r")
    app.wait_for("writing")
    delays = []
    for index in range(count):
        time.sleep(_KEY_PAUSE)
        letter = chr(ord("Ѐ") + index)  # Each is new to the screen.
        app.press(letter)
        delays.append(1000 * app.wait_for(letter))
    app.press("\x1b[5~" * count)  # Page Up, to the answer's heading.
    time.sleep(1)
    app.press("\x1b")
    app.wait_for("stopped")  # So it was generating all along.
    return _delays("Key to echo, while generating", delays)
