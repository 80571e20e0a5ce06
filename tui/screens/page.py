"""What the five screens have in common."""

from typing import TYPE_CHECKING, ClassVar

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
