"""What every reader produces."""

from dataclasses import dataclass
from typing import Any

Row = tuple[str, dict[str, Any]]  # Where it was found, and its columns.
Message = dict[str, Any]  # OpenAI's form, with string content.


@dataclass(frozen=True, slots=True)
class Text:
    """A document, or one piece of a long one. `continues` marks every piece but the first."""

    text: str
    source: str = ""
    continues: bool = False


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    source: str = ""


Example = Text | Conversation


class RowError(ValueError):
    """What is wrong with one row. The reader adds the file and line."""
