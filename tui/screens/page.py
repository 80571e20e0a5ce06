"""What the five screens have in common."""

from typing import TYPE_CHECKING, ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.screen import Screen

from mlxgpt.tui.widgets.key_bar import KeyBar
from mlxgpt.tui.widgets.top_bar import PAGES, TopBar

if TYPE_CHECKING:
    from mlxgpt.tui.app import MlxgptApp


class Page(Screen[None]):
    NAME: ClassVar[str]
    HELP: ClassVar[str]
    BINDING_GROUP_TITLE = "Every screen"
    BINDINGS = [
        *(
            Binding(f"{number},f{number}", f"app.switch_mode('{name}')", name.title(), show=False)
            for number, name in enumerate(PAGES, 1)
        ),
        Binding("escape", "leave_field", "Leave a text box", show=False),
        Binding("ctrl+t", "toggle_side", "Hide or show the side panel", show=False),
    ]

    app: "MlxgptApp"

    def __init__(self) -> None:
        super().__init__()
        self._styled_for = self.app.theme
        # Textual adds these after the first layout, and then styles and lays out everything again.
        sides = self.app.HORIZONTAL_BREAKPOINTS, self.app.VERTICAL_BREAKPOINTS
        for length, points in zip(self.app.size, sides, strict=True):
            self.add_class(max(point for point in points if point[0] <= length)[1], update=False)

    def _on_screen_resume(self, event: events.ScreenResume) -> None:
        """Runs before Textual's own handler, which restyles every widget unless told not to."""
        event.refresh_styles = self._styled_for != self.app.theme
        self._styled_for = self.app.theme

    def compose(self) -> ComposeResult:
        yield TopBar(self.NAME)
        yield from self.body()
        yield KeyBar()

    def body(self) -> ComposeResult:
        raise NotImplementedError

    def action_leave_field(self) -> None:
        self.set_focus(None)

    def action_toggle_side(self) -> None:
        for panel in self.query(".side"):
            panel.display = not panel.display
