"""A base for widgets that draw their own lines, which is far quicker than laying text out."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from textual.color import Color
from textual.strip import Strip
from textual.widget import Widget

# Text, and how it looks: words such as "bold", a theme colour, and "on" another theme colour.
Span = tuple[str, str]
Line = Sequence[Span]

_ATTRIBUTES = {"bold", "italic", "underline", "reverse"}


def line_width(line: Line) -> int:
    return sum(cell_len(text) for text, _ in line)


class Painted(Widget):
    """Subclasses give `paint`, and call `repaint` when what it would return has changed."""

    ALLOW_SELECT = False

    def __init__(self, *, id: str | None = None, classes: str | None = None) -> None:
        super().__init__(id=id, classes=classes)
        self._strips: list[Strip] | None = None
        self._looks: dict[str, Style] = {}

    def paint(self, width: int, height: int) -> Iterable[Line]:
        raise NotImplementedError

    def repaint(self) -> None:
        self._strips = None
        self.refresh()

    def on_resize(self) -> None:
        self.repaint()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._looks = {}
        self._strips = None

    def render_line(self, y: int) -> Strip:
        width, height = self.size
        if self._strips is None:
            self._strips = [self._strip(line, width) for line in self.paint(width, height)]
        return self._strips[y] if y < len(self._strips) else self._strip((), width)

    def _strip(self, line: Line, width: int) -> Strip:
        segments = [Segment(text, self._look(look)) for text, look in line if text]
        return Strip(segments).adjust_cell_length(width, self._look(""))

    def _look(self, look: str) -> Style:
        if look not in self._looks:
            self._looks[look] = self.rich_style + self._parse(look)
        return self._looks[look]

    def _parse(self, look: str) -> Style:
        front, _, back = f" {look}".partition(" on ")
        words = front.split()
        colours = [self._colour(word).rich_color for word in words if word not in _ATTRIBUTES]
        style = Style.parse(" ".join(_ATTRIBUTES.intersection(words)))
        return style + Style(
            color=colours[0] if colours else None,
            bgcolor=self._colour(back).rich_color if back else None,
        )

    def _colour(self, name: str) -> Color:
        # Textual's terminal-colour themes write "ansi_default 50%".
        colour = Color.parse(self.app.theme_variables[name].split()[0])
        return self.background_colors[1] + colour
