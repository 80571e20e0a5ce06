import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from rich.color import Color, ColorSystem
from support.tui import PATIENCE_SECONDS, in_event_loop, opened

from mlxgpt.bench.tui import Terminal, live_run, typing_while_generating
from mlxgpt.errors import InputError
from mlxgpt.runs.control import request
from mlxgpt.runs.folder import Run
from mlxgpt.runs.status import summarize
from mlxgpt.store.checkpoints import list_checkpoints
from mlxgpt.tui.app import copy_on_mac
from mlxgpt.tui.preferences import Preferences
from mlxgpt.tui.themes import DARK, LIGHT
from mlxgpt.tui.widgets.top_bar import PAGES

WITHOUT_MLX = """
import asyncio, sys
from support.tui import opened

async def main():
    async with opened() as user:
        await user.sees("done")
        await user.press("enter")
        await user.sees("Sample at")

asyncio.run(main())
print(*sorted({"mlx", "numpy"} & sys.modules.keys()))
"""


def test_lists_and_watches_runs_without_importing_mlx(fox):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))
    }
    command = [sys.executable, "-c", WITHOUT_MLX]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == ""


def test_the_demo_started_in_a_real_terminal_outlives_the_app_and_the_terminal(workdir):
    with Terminal(workdir) as app:
        app.wait_for("Train the demo model")
        app.press("\r")
        app.wait_for("starting")
        app.press("q")
        assert app.process.wait(PATIENCE_SECONDS) == 0
    run, deadline = Run("runs/demo"), time.monotonic() + PATIENCE_SECONDS
    while (status := summarize(run).status) not in ("stopped", "done"):
        assert time.monotonic() < deadline, status
        if status == "running":
            request(run, "stop")
        time.sleep(0.2)
    assert list_checkpoints(run)


def test_keys_are_echoed_in_a_real_terminal_while_the_model_writes(workdir):
    with live_run(workdir / "live") as run, Terminal(workdir, "tui", str(run.path)) as app:
        app.wait_for("training")
        assert len(typing_while_generating(app, run, 3).ours) == 3


def test_prints_the_list_when_piped_and_refuses_a_missing_run(fox, cli):
    assert re.search(r"runs/fox +train +done", cli().stdout)
    result = cli("tui", "nowhere")
    assert result.status == 2 and "nowhere is not a run folder" in result.stderr


@in_event_loop
async def test_every_screen_has_help_that_lists_its_keys():
    async with opened(size=(100, 70)) as user:
        for number, name in enumerate(PAGES, 1):
            await user.press(f"f{number}")
            await user.until(lambda: user.app.focused)
            await user.press("escape")
            page = user.app.screen
            assert name == page.NAME
            await user.press("?")
            await user.sees(page.HELP[:30], *(b.tooltip or b.description for b in page.BINDINGS))
            await user.press("escape")


@in_event_loop
async def test_the_palette_switches_the_theme_which_is_remembered():
    async with opened() as user:
        await user.press("ctrl+p", *"light or")
        await user.sees("Switch between the two")
        await user.until(lambda: "Quit" not in user.text)
        await user.press("enter")
        await user.until(lambda: Preferences.read(Path("home")).theme == LIGHT.name)
    async with opened() as user:
        assert user.app.theme == LIGHT.name


@in_event_loop
async def test_the_palette_runs_a_screens_commands_and_other_themes_draw(fox):
    async with opened(fox) as user:
        await user.sees("training")
        for theme in ("nord", "textual-light", "ansi-dark"):
            user.app.theme = theme
            await user.pilot.pause()
        await user.press("ctrl+p", *"next metric")
        await user.until(lambda: "Chart the next" in user.text and "Quit" not in user.text)
        await user.press("enter")
        await user.sees("Token accuracy")


@in_event_loop
async def test_a_theme_reaches_the_screens_that_were_not_showing():
    async with opened() as user:
        await user.app.switch_mode("launch")
        await user.sees("New run")
        await user.app.switch_mode("runs")
        user.app.theme = LIGHT.name
        for name in ("runs", "launch", "chat"):
            await user.app.switch_mode(name)
            await user.until(lambda: user.app.screen.styles.background.brightness > 0.5)
            assert all(
                each.background_colors[0].brightness > 0.5 for each in user.app.screen.children
            )


def test_damaged_preferences_give_the_defaults_and_newer_ones_are_refused():
    Path("preferences.json").write_text("{")
    assert Preferences.read(Path()) == Preferences()
    Path("preferences.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="newer mlxgpt"):
        Preferences.read(Path())


@pytest.mark.parametrize("theme", [DARK, LIGHT], ids=lambda theme: theme.name)
def test_theme_colours_survive_a_256_colour_terminal(theme):
    for colour in {theme.background, theme.foreground, *theme.variables.values()}:
        wanted = Color.parse(colour)
        shown = wanted.downgrade(ColorSystem.EIGHT_BIT).get_truecolor()
        assert shown == pytest.approx(wanted.get_truecolor(), abs=10), colour


def test_a_mac_copies_through_pbcopy_in_utf_8(workdir, monkeypatch):
    (workdir / "pbcopy").write_text('#!/bin/sh\n{ echo "$LC_ALL"; cat; } > copied\n')
    (workdir / "pbcopy").chmod(0o755)
    monkeypatch.setenv("PATH", str(workdir), prepend=os.pathsep)
    monkeypatch.setattr(sys, "platform", "darwin")
    copy_on_mac("é图🪁")
    assert Path("copied").read_text(encoding="utf-8") == "en_US.UTF-8\né图🪁"


@in_event_loop
async def test_quits_from_a_dialog():
    async with opened() as user:
        await user.press("?")
        await user.sees("esc closes")
        await user.press("ctrl+q")
        assert user.app.return_code == 0
