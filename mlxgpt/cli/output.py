"""Results go to standard output; progress, notices and errors to standard error."""

import json
import math
import sys
from typing import Any

from rich.console import Console, RenderableType


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit, but a closed stderr must not end a run."""
        if not self.stderr:
            raise BrokenPipeError
        self.quiet = True


# Strings are never read as markup: style with rich.text.Text. Pass users' and models' text
# through terminal.printable first.
stdout = _Console(markup=False, highlight=False, emoji=False)
stderr = _Console(markup=False, highlight=False, emoji=False, stderr=True)


def seconds_between_updates(is_live: bool) -> float:
    """Progress is redrawn in place if it is live, and otherwise adds a line each time."""
    return 0.2 if is_live else 5.0


def print_table(table: RenderableType) -> None:
    """Wraps to fit a terminal. In a pipe or a file, each row stays on one line."""
    unwrapped = _Console(markup=False, highlight=False, emoji=False, width=10_000)
    (stdout if stdout.is_terminal else unwrapped).print(table)


def print_json(value: object) -> None:
    """One line of strict JSON in ASCII, which no terminal acts on. NaN becomes null."""
    sys.stdout.write(json.dumps(_finite(value), default=str) + "\n")


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
