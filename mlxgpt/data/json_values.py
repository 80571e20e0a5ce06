"""Parses single JSON values within limits, keeping the spelling of numbers."""

import ast
import json
from contextlib import suppress
from typing import Any, Self

from mlxgpt.data.example import RowError
from mlxgpt.limits import MAX_DATA_JSON_DEPTH

_PYTHON_LITERAL_CHARACTERS = 1 << 18  # Python's parser needs hundreds of bytes for each.
_TOO_DEEP = f"nested more than {MAX_DATA_JSON_DEPTH} levels deep, which is the limit"


class WrittenNumber(float):
    """So that an answer of 1.50 is not learned as 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


# pandas writes NaN for a missing value. Tabs and line breaks typed into a string are accepted.
_DECODER = json.JSONDecoder(parse_float=WrittenNumber, parse_constant=lambda _: None, strict=False)


def parse_value(text: str, start: int) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends. Raises JSONDecodeError or RowError."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise RowError(_TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise RowError("a number has thousands of digits") from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_DATA_JSON_DEPTH:
        _require_shallow(value)
    return value, end


def parse_cell(value: object, what: str) -> Any:
    """A structure that a table may hold as a string of JSON."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    try:
        parsed, end = parse_value(text, 0)
    except json.JSONDecodeError as error:
        if text.startswith(("[{'", "{'", "[['")) and len(text) < _PYTHON_LITERAL_CHARACTERS:
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return ast.literal_eval(text)  # How pandas writes a list into a cell.
        raise RowError(f"{what} is not valid JSON ({error.msg})") from None
    if end < len(text):
        raise RowError(f"{what} is not valid JSON (more follows its end)")
    return parsed


def _require_shallow(value: object) -> None:
    level = [value]
    for _ in range(MAX_DATA_JSON_DEPTH):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise RowError(_TOO_DEEP)
