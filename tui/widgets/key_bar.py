"""The keys that work now, along the bottom of the screen. Each can be clicked.

Textual's own footer mounts a widget per key at every change of focus, which takes longer than a
key press may, and runs off the edge of a narrow terminal.
"""

from collections.abc import Iterable

from rich.cells import cell_len
from textual import events
from textual.binding import Binding

from mlxgpt.tui.widgets.painted import Line, Painted, Span


class KeyBar(Painted):
    def __init__(self) -> None:
        super().__init__()
        self._right_edges: dict[str, int] = {}

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.repaint())

    def paint(self, width: int, height: int) -> Iterable[Line]:
        line: list[Span] = []
        self._right_edges, edge = {}, 0
        for binding in self._usable():
            name, description = f" {self.app.get_key_display(binding)}", f" {binding.description} "
            edge += cell_len(name + description)
            if edge <= width + 1:
                line += [(name, "bold accent"), (description, "")]
                self._right_edges[binding.key] = edge
        return [line]

    def _usable(self) -> Iterable[Binding]:
        """In the order that the screen declares them, less those that a text box would swallow."""
        bound = self.screen.active_bindings.values()
        active = {each.binding.action for each in bound if each.node is self.screen}
        for declared in self.screen.BINDINGS:
            binding = next(iter(Binding.make_bindings([declared])))
            if binding.show and binding.action in active:
                yield binding

    def on_click(self, event: events.Click) -> None:
        if keys := [key for key, edge in self._right_edges.items() if event.x < edge]:
            self.app.simulate_key(keys[0])
