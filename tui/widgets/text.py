"""Widgets for text that came from a model, a file or a user: never markup, never control codes."""

from collections.abc import Iterable
from typing import TypeVar

from textual.content import Content
from textual.widget import Widget
from textual.widgets import Static

from mlxgpt.terminal import one_line, printable

MUTED = "$foreground-muted"

W = TypeVar("W", bound=Widget)


def plain(text: str, style: str = "") -> Content:
    return Content.styled(printable(text).expandtabs(4), style)


def cell(text: str, style: str = "") -> Content:
    return Content.styled(one_line(text), style)


def facts(rows: Iterable[tuple[str, str]]) -> Content:
    """Labels and values in two columns."""
    rows = list(rows)
    width = max((len(label) for label, _ in rows), default=0) + 2
    return Content("\n").join(
        cell(label.ljust(width), MUTED) + cell(value) for label, value in rows
    )


def pane(widget: W, title: str = "") -> W:
    """Gives a widget a border with a title."""
    widget.border_title = cell(title) if title else None
    return widget.add_class("pane")


class Text(Static):
    def __init__(self, text: str = "", *, id: str | None = None, classes: str = "") -> None:
        super().__init__(plain(text), id=id, classes=classes, markup=False)

    def show(self, text: str | Content) -> None:
        """Does nothing if the text is the same, so that polling costs no layout."""
        content = plain(text) if isinstance(text, str) else text
        if not (isinstance(self.content, Content) and content.is_same(self.content)):
            self.update(content)


class Alert(Text):
    """Takes no room while it has nothing to say."""

    def show(self, text: str | Content) -> None:
        self.set_class(bool(text), "-shown")
        super().show(text)
