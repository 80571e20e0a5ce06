"""Remakes docs/images from real runs on the built-in text. Run it with .venv/bin/python."""

import asyncio
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

from textual.pilot import Pilot

import mlxgpt
from mlxgpt.runs.control import request
from mlxgpt.runs.folder import RUNS_ROOT, Run
from mlxgpt.runs.log import HistoryReader
from mlxgpt.runs.status import summarize
from mlxgpt.tui.app import MlxgptApp
from mlxgpt.tui.themes import LIGHT

IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"
SIZE = (132, 44)
RUN = Run(RUNS_ROOT / "python-docs")
FLAGS = ["--preset=mini", "--steps=600", "--eval-every=40", "--prompt=The function"]
PHOTOGRAPHED_STEP = 490


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.1)


async def photograph(pilot: Pilot[None], name: str, once_it_shows: str) -> None:
    def screen() -> str:
        return pilot.app.export_screenshot(title="mlxgpt", simplify=True)

    while once_it_shows not in screen():
        await asyncio.sleep(1)
    await pilot.pause(1)
    # The picture fetches no font; it takes the reader's own.
    picture = re.sub(r"@font-face \{.*?\}", "", screen(), flags=re.DOTALL)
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
    app.theme = LIGHT.name
    await pilot.press("2")
    await photograph(pilot, "launch", "Parameters")


async def main() -> None:
    for optimizer in ("adamw", "muon"):
        mlxgpt.train(preset="tiny", optimizer=optimizer, out=RUNS_ROOT / f"tiny-{optimizer}")
    app = MlxgptApp(RUNS_ROOT, Path("home"))
    async with app.run_test(size=SIZE) as pilot:
        await tour(app, pilot)


if __name__ == "__main__":
    IMAGES.mkdir(exist_ok=True)
    os.environ.pop("NO_COLOR", None)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        asyncio.run(main())
