"""A text laid out token by token, with a cursor that picks one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from textual import events
from textual.binding import Binding
from textual.message import Message

from mlxgpt.terminal import printable
from mlxgpt.tui.widgets.painted import Line, Painted, Span


def token_label(text: str, space: str = "·") -> str:
    """A token on one line, with its white space visible."""
    return printable(text.replace("\n", "↵").replace("\t", "→").replace(" ", space)) or "∅"


@dataclass(frozen=True)
class _Place:
    row: int
    column: int


class TokenView(Painted, can_focus=True):
    BINDING_GROUP_TITLE = "Tokens"
    BINDINGS = [
        Binding("left", "move(-1)", "Previous token", show=False),
        Binding("right", "move(1)", "Next token", show=False),
        Binding("up", "move_row(-1)", "Line above", show=False),
        Binding("down", "move_row(1)", "Line below", show=False),
    ]

    class Moved(Message):
        """The cursor is on another token."""

    def __init__(self) -> None:
        super().__init__()
        self.cursor = 0
        self._spans: Sequence[Span] = ()
        self._places: list[_Place] = []
        self._top = 0

    def show(self, spans: Sequence[Span]) -> None:
        """One span per token. A span that holds "↵" ends its line."""
        self._spans = spans
        self.cursor = max(0, min(self.cursor, len(spans) - 1))
        self.repaint()

    def paint(self, width: int, height: int) -> Iterable[Line]:
        if not self._spans:
            return []
        self._places = _lay_out(self._spans, width)
        row = self._places[self.cursor].row
        self._top = min(max(self._top, row - height + 1), row)
        lines: list[list[Span]] = [[] for _ in range(height)]
        for index, (place, (text, look)) in enumerate(zip(self._places, self._spans, strict=True)):
            if 0 <= place.row - self._top < height:
                look = f"bold reverse {look}" if index == self.cursor else look
                lines[place.row - self._top].append((text, look))
        return lines

    def select(self, index: int) -> None:
        if 0 <= index < len(self._spans):
            self.cursor = index
            self.repaint()
            self.post_message(self.Moved())

    def _select_at(self, row: int, column: int) -> None:
        before = [i for i, at in enumerate(self._places) if at.row == row and at.column <= column]
        if before:
            self.select(before[-1])

    def action_move(self, tokens: int) -> None:
        self.select(self.cursor + tokens)

    def action_move_row(self, rows: int) -> None:
        if self.cursor < len(self._places):
            place = self._places[self.cursor]
            self._select_at(place.row + rows, place.column)

    def on_click(self, event: events.Click) -> None:
        if offset := event.get_content_offset(self):
            self._select_at(self._top + offset.y, offset.x)

    def on_mouse_scroll_up(self) -> None:
        self.action_move_row(-1)

    def on_mouse_scroll_down(self) -> None:
        self.action_move_row(1)


def _lay_out(spans: Sequence[Span], width: int) -> list[_Place]:
    places, row, column = [], 0, 0
    for text, _ in spans:
        if column and column + cell_len(text) > width:
            row, column = row + 1, 0
        places.append(_Place(row, column))
        column = width + 1 if "↵" in text else column + cell_len(text)
    return places
