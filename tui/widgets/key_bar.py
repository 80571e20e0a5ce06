"""The keys that work now, along the bottom of the screen. Each can be clicked.

Textual's own footer mounts a widget per key at every change of focus, which takes longer than a
key press may, and runs off the edge of a narrow terminal.
"""

from collections.abc import Iterable

from rich.cells import cell_len
from textual import events

from mlxgpt.tui.widgets.painted import Line, Painted, Span


class KeyBar(Painted):
    def __init__(self) -> None:
        super().__init__()
        self._right_edges: dict[str, int] = {}

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.repaint())

    def paint(self, width: int, height: int) -> Iterable[Line]:
        line: list[Span] = []
        self._right_edges, edge, actions = {}, 0, set()
        for key, (_, binding, enabled, _) in self.screen.active_bindings.items():
            if not (binding.show and enabled) or binding.action in actions:
                continue
            actions.add(binding.action)
            name, description = f" {self.app.get_key_display(binding)}", f" {binding.description} "
            edge += cell_len(name + description)
            if edge <= width + 1:
                line += [(name, "bold accent"), (description, "")]
                self._right_edges[key] = edge
        return [line]

    def on_click(self, event: events.Click) -> None:
        if keys := [key for key, edge in self._right_edges.items() if event.x < edge]:
            self.app.simulate_key(keys[0])
