"""What the readers produce: examples, and a count of what they left out."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from mlxgpt.errors import InputError

# What to make of bad answers: leave them out, keep those that are plainly marked as bad, or keep
# also those with a `label` of 0, which could have been a class.
BadAnswers = Literal["skip", "disliked", "any"]
Row = tuple[str, dict[str, Any]]  # Where it was found, and its columns.
# OpenAI's form, with string content. An assistant's message may also hold "reasoning_content",
# and "weight": 0 if it is only context and must not be scored.
Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
    "function_call": "function_call",  # ShareGPT's turn for a call, made by the assistant.
}


@dataclass(frozen=True, slots=True)
class Text:
    """A document, or one piece of a long one. `continues` marks every piece but the first."""

    text: str
    source: str = ""
    continues: bool = False
    is_file: bool = False  # Rather than one row of a file.


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    source: str = ""
    was_templated: bool = False  # Parsed from a chat template's output, so it may hold more of it.
    row: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)  # For metrics.
    # These two are read only for an objective that uses feedback. `messages` is always what may be
    # learned, so after a thumbs down it has no scored answer.
    rejected: list[Message] | None = None  # The same conversation, with an answer to be avoided.
    is_rated: bool = False  # The row has a thumbs up or down.
    is_correction: bool = False  # It overrules other answers to its prompt, and is never held out.


Example = Text | Conversation


class RowError(ValueError):
    """What is wrong with one row. The reader adds the file and line."""


class AmbiguousData(InputError):
    """`choices` maps each possible meaning of the data to the flags that select it.

    If naming columns would settle it, `columns` has their names or numbers, each with one value.
    A `hint` about flags follows the problem wherever flags can be typed.
    """

    def __init__(
        self,
        problem: str,
        choices: Mapping[str, str] | None = None,
        columns: Mapping[str, object] | None = None,
        hint: str = "",
    ) -> None:
        self.problem, self.choices, self.columns = problem, dict(choices or {}), dict(columns or {})
        self.hint = hint
        ways = (f"To {purpose}, add `{flags}`" for purpose, flags in self.choices.items())
        super().__init__(". ".join([self.hinted_problem, *ways]))

    @property
    def hinted_problem(self) -> str:
        return f"{self.problem}; {self.hint}" if self.hint else self.problem

    def at(self, place: str) -> "AmbiguousData":
        return AmbiguousData(f"{place}: {self.problem}", self.choices, self.columns, self.hint)


_PLACES_SHOWN = 3
_COLUMNS_COUNTED = 1000


class Omissions:
    """Counts what was skipped, by kind, and keeps the first few places of each."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._places: defaultdict[str, list[str]] = defaultdict(list)
        self._columns: set[str] = set()

    def add(self, what: str, place: str) -> None:
        self._counts[what] += 1
        if self._counts[what] <= _PLACES_SHOWN:
            self._places[what].append(place)

    def add_columns(self, columns: list[str], file: str) -> None:
        """Each name counts once, however many rows and files have it."""
        for column in columns:
            if column not in self._columns and len(self._columns) < _COLUMNS_COUNTED:
                self._columns.add(column)
                self.add("unused columns", f"{column[:40]!r} in {file}")

    def sentences(self) -> list[str]:
        return [
            f"Skipped {what} ({count:,}): {'; '.join(self._places[what])}"
            + ("; …" if count > _PLACES_SHOWN else "")
            for what, count in self._counts.items()
        ]
