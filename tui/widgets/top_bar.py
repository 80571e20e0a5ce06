"""The line of tabs above every screen."""

from collections.abc import Iterable

from textual import events

from mlxgpt.tui.widgets.painted import Line, Painted, Span, line_width

PAGES = ("runs", "launch", "train", "chat", "inspect")

_BRAND = " ◆ mlxgpt "
_TAB_WIDTH = 11


class TopBar(Painted):
    def __init__(self, current: str) -> None:
        super().__init__()
        self._current = current

    def paint(self, width: int, height: int) -> Iterable[Line]:
        line: list[Span] = [(_BRAND, "bold secondary")]
        for number, name in enumerate(PAGES, 1):
            if name == self._current:
                line.append((f"{number} {name.title()}".center(_TAB_WIDTH), "bold reverse primary"))
            else:
                line.append((f"{number} {name.title()}".center(_TAB_WIDTH), "foreground-muted"))
        hints = [("^p", "bold accent"), (" Commands  ", "foreground-muted")] if width > 90 else []
        hints += [("?", "bold accent"), (" Help ", "foreground-muted")]
        gap = width - line_width(line + hints)
        return [[*line, (" " * gap, ""), *hints]]

    async def on_click(self, event: events.Click) -> None:
        tab = (event.x - len(_BRAND)) // _TAB_WIDTH
        if 0 <= tab < len(PAGES):
            self.app.switch_mode(PAGES[tab])
        elif event.x >= self.size.width - 7:
            await self.app.run_action("help")
        elif event.x >= self.size.width - 20:
            await self.app.run_action("command_palette")
