"""Remakes docs/images from real runs, two of them on SmolLM2. Run it with .venv/bin/python."""

import asyncio
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

from textual.pilot import Pilot
from textual.widgets import Input

import mlxgpt
from mlxgpt.cli.main import build_app
from mlxgpt.runs.control import request
from mlxgpt.runs.folder import RUNS_ROOT, Run
from mlxgpt.runs.log import HistoryReader
from mlxgpt.runs.status import summarize
from mlxgpt.tui.app import MlxgptApp
from mlxgpt.tui.themes import DARK, LIGHT

IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"
SIZE = (132, 44)
RUN = Run(RUNS_ROOT / "python-docs")
FLAGS = ["--preset=mini", "--steps=600", "--eval-every=40", "--prompt=The function"]
PHOTOGRAPHED_STEP = 490
CAFE = """\
question,answer
When do you open?,7 am.
When do you close?,9 pm.
What is the wifi password?,otter42.
What is your address?,14 Larch Street.
How much is an espresso?,$2.80.
How much is a latte?,$4.10.
How much is a croissant?,$3.25.
When was the cafe founded?,2011.
How many seats do you have?,38.
Which day are you closed?,Monday.
Where do the beans come from?,Rwanda.
What is the soup of the day?,Leek and potato.
"""
CORRECTIONS = {"How much is an espresso?": "$2.95.", "Do you allow dogs?": "Yes, on the terrace."}


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.1)


def screen(pilot: Pilot[None]) -> str:
    return pilot.app.export_screenshot(title="mlxgpt", simplify=True)


async def once_it_shows(pilot: Pilot[None], word: str) -> None:
    await pilot.pause(1)
    while word not in screen(pilot):
        await asyncio.sleep(2)


async def photograph(pilot: Pilot[None], name: str, word: str) -> None:
    await once_it_shows(pilot, word)
    await pilot.pause(1)
    # The picture fetches no font; it takes the reader's own.
    picture = re.sub(r"@font-face \{.*?\}", "", screen(pilot), flags=re.DOTALL)
    picture = picture.replace("Fira Code, monospace", "Menlo, 'DejaVu Sans Mono', monospace")
    picture = re.sub(r"<!--.*?-->|^\s+", "", picture, flags=re.MULTILINE)
    (IMAGES / f"{name}.svg").write_text(picture, encoding="utf-8")


async def tour(app: MlxgptApp, pilot: Pilot[None]) -> None:
    app.start_trainer(["train", *FLAGS, f"--out={RUN.path}"], RUN.path)
    (trainer,) = app.trainers.values()
    try:
        reader = HistoryReader(RUN)
        await until(
            lambda: (
                trainer.process.poll() is not None
                or (reader.refresh() and reader.history.step >= PHOTOGRAPHED_STEP)
            )
        )
        if cause := summarize(RUN).cause:
            raise SystemExit(cause)
        await pilot.press("l")
        await photograph(pilot, "train", "validation")
        request(RUN, "stop")
        await until(lambda: trainer.process.poll() is not None)
    finally:
        trainer.process.kill()

    await pilot.press("i", *"The return value of the function is a new list object", "enter")
    await until(lambda: app.screen.query_one("TokenView").has_focus)
    await pilot.press("left", "left", "left", "left", "left", "l")
    await photograph(pilot, "inspect", "Looks")
    await pilot.press("1")
    await pilot.pause(2)
    await pilot.press("down", "space", "down", "space", "up", "up")
    await photograph(pilot, "runs", "Validation")


async def cafe_tour(app: MlxgptApp, pilot: Pilot[None]) -> None:
    """From a table to a corrected model."""
    Path("cafe.csv").write_text(CAFE, encoding="utf-8")
    app.theme = LIGHT.name
    await pilot.pause(1)  # A screen that opens at once keeps a strip of the old theme.
    app.action_new("finetune")
    await pilot.pause(2)
    app.screen.query_one("#flags", Input).value = "--final-answers 12"
    await pilot.press(*"cafe.csv")
    await photograph(pilot, "launch", "Parameters")
    app.theme = DARK.name
    await pilot.press("ctrl+s")
    await once_it_shows(pilot, "Trained.")
    await pilot.press("c")
    for question, answer in CORRECTIONS.items():
        await pilot.press("ctrl+n", *question, "enter")
        await once_it_shows(pilot, "Correct")
        await pilot.press("ctrl+k")
        await once_it_shows(pilot, "prefer")
        await pilot.press(*answer, "enter")
        await pilot.pause(1)
    await pilot.press("ctrl+a")
    await photograph(pilot, "results", "Replaced")


async def main() -> None:
    for optimizer in ("adamw", "muon"):
        mlxgpt.train(preset="tiny", optimizer=optimizer, out=RUNS_ROOT / f"tiny-{optimizer}")
    app = MlxgptApp(RUNS_ROOT, Path("home"), build_app)
    async with app.run_test(size=SIZE) as pilot:
        await tour(app, pilot)
        await cafe_tour(app, pilot)


if __name__ == "__main__":
    IMAGES.mkdir(exist_ok=True)
    os.environ.pop("NO_COLOR", None)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        asyncio.run(main())
