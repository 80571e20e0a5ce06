"""How `--help` is laid out."""

from typing import TYPE_CHECKING

from rich.console import Console, ConsoleOptions
from rich.text import Text

if TYPE_CHECKING:
    from cyclopts.help import DefaultFormatter, HelpPanel


class Reflowing:
    """Plain help would keep a docstring's line breaks, beside those that the terminal needs."""

    def __call__(self, console: Console, options: ConsoleOptions, panel: "HelpPanel") -> None:
        for entry in panel.entries:
            if isinstance(text := getattr(entry.description, "primary_renderable", None), Text):
                text.plain = text.plain.replace("\n", " ")
        _default()(console, options, panel)

    def render_usage(self, console: Console, options: ConsoleOptions, usage: object) -> None:
        _default().render_usage(console, options, usage)


def _default() -> "DefaultFormatter":
    """Imported late, so that only help waits for it."""
    from cyclopts.help import DefaultFormatter

    return DefaultFormatter()
