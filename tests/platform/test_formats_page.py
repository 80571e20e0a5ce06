from dataclasses import fields
from pathlib import Path
from typing import get_args

from mlxgpt import limits
from mlxgpt.runs.events import Event

PAGE = (Path(__file__).parents[2] / "docs" / "formats.md").read_text(encoding="utf-8")


def test_every_limit_is_stated():
    assert [name for name in vars(limits) if name.isupper() and f"`{name}`" not in PAGE] == []


def test_every_field_of_every_event_is_stated():
    for kind in get_args(Event):
        [row] = [r for r in PAGE.splitlines() if r.startswith(f"| `{kind.__name__.lower()}` |")][:1]
        assert [field.name for field in fields(kind)[1:] if f"`{field.name}`" not in row] == []
