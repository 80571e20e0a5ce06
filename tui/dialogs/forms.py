"""Dialogs with fields to fill in."""

import os
from pathlib import Path

from textual import on
from textual.app import ComposeResult
from textual.containers import HorizontalGroup
from textual.widgets import Button, Input, Select

from mlxgpt.files import typed_path
from mlxgpt.tui.dialogs.dialog import Dialog
from mlxgpt.tui.widgets.field import choice_field, text_field
from mlxgpt.tui.widgets.text import Text

_FORMATS = {
    "hf": "Hugging Face, for transformers",
    "mlx": "MLX, for mlx-lm",
    "gguf": "GGUF, for llama.cpp and Ollama",
    "teachable": "TeachableLLM zip",
}
_ENDINGS = {"gguf": ".gguf", "teachable": ".zip"}


class TrainFurther(Dialog[int]):
    HINT = "enter starts · esc closes"

    def __init__(self, step: int) -> None:
        super().__init__("Train further")
        self._step = step
        self._steps = text_field("steps", "Up to step", "", value=str(2 * step))

    def body(self) -> ComposeResult:
        yield Text(f"This run finished at step {self._step:,}.", classes="lead")
        yield self._steps

    def on_input_submitted(self) -> None:
        steps = self._steps.value.replace(",", "")
        if steps.isdecimal() and len(steps) < 16 and int(steps) > self._step:
            self.dismiss(int(steps))
        else:
            self._steps.show_problem(f"must be a whole number above {self._step:,}")


class Export(Dialog[tuple[str, Path]]):
    HINT = "tab moves · esc closes"

    def __init__(self, name: str) -> None:
        super().__init__(f"Export {name}")
        self._run_name = name
        self._format = choice_field("format", "Format", _FORMATS)
        self._out = text_field("out", "Save as", "")

    def body(self) -> ComposeResult:
        yield self._format
        yield self._out
        with HorizontalGroup(classes="buttons"):
            yield Button("Export", "primary", compact=True)

    @on(Select.Changed)
    def _suggest_name(self) -> None:
        kind = self._format.value
        self.query_one(Input).value = f"exports/{self._run_name}{_ENDINGS.get(kind, f'-{kind}')}"

    @on(Button.Pressed)
    @on(Input.Submitted)
    def _accept(self) -> None:
        out = typed_path(self._out.value)
        if os.path.lexists(out):
            self._out.show_problem("already exists; choose another name")
        else:
            self.dismiss((self._format.value, out))
