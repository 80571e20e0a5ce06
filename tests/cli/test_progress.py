import errno
import io
import math
from dataclasses import replace

import pytest
from rich.console import Console
from support.runs import finished, progress, started

from mlxgpt.cli.progress import ProgressDisplay, loss_curve
from mlxgpt.runs.events import Sample, Validation

EVENTS = [
    started(description="[/ tiny"),
    progress(1, math.nan),
    *map(progress, range(2, 101)),
    Validation(100, 1.5, 0.4, True),
    Sample(100, "[bold]", "\x1b[2J"),
    finished(100),
]


def shown(file, terminal, events=EVENTS):
    console = Console(file=file, force_terminal=terminal, force_interactive=terminal, markup=False)
    with ProgressDisplay(console) as on_event:
        for event in events:
            on_event(event)
    return file.getvalue()


@pytest.mark.parametrize("terminal", [False, True])
def test_a_run_is_reported_and_its_text_stays_text(terminal):
    text = shown(io.StringIO(), terminal)
    for words in ("[/ tiny", "5k parameters", "step 1/100", "[bold]", "\\x1b[2J", "loss 1.500"):
        assert words in text
    assert "\x1b[2J" not in text and ("\x1b" in text) == terminal


@pytest.mark.parametrize("terminal", [False, True])
def test_a_closed_terminal_does_not_end_the_run(terminal):
    class Closing(io.StringIO):
        def write(self, text):
            if "step 1/100" in self.getvalue():
                raise OSError(errno.EIO, "Input/output error")
            return super().write(text)

    assert "Finished" not in shown(Closing(), terminal)


@pytest.mark.parametrize(
    ("computed", "told"),
    [(800, " (shared prefixes left 800 to compute)"), (6300, ""), (7000, ""), (0, "")],
)
def test_the_last_line_tells_of_shared_prefixes_if_they_saved_work(computed, told):
    text = shown(io.StringIO(), False, [replace(finished(100), computed_tokens=computed)])
    assert f"6.4k tokens in 3.0s{told}, validation loss" in text


def test_the_curve_runs_from_top_left_to_bottom_right():
    top, *_, bottom, legend = loss_curve([(0, 4.0), (50, 1.0)], [(50, 4.0)], 40).plain.split("\n")
    assert top.startswith("      4 │⠑") and top.endswith("o") and len(top) == len(bottom) < 40
    assert bottom.startswith("      1 │  ") and legend.endswith("steps 0 to 50")
