"""`mlxgpt data`"""

import json as json_module
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from mlxgpt.cli.output import stdout
from mlxgpt.data.example import Conversation, Example
from mlxgpt.data_settings import DataSettings
from mlxgpt.errors import InputError
from mlxgpt.notices import notice
from mlxgpt.terminal import one_line

if TYPE_CHECKING:
    from mlxgpt.data.summary import DataSummary, Lengths

_SHOWN_CHARACTERS = 200
_SHOWN_MESSAGES = 6


def data(
    *paths: Path,
    json: Annotated[bool, Parameter(negative=())] = False,
    options: Annotated[DataSettings | None, Parameter(name="*")] = None,
) -> None:
    """Show how data files are read.

    Parameters
    ----------
    paths
        Files, folders or zip archives.
    json
        Print every example as a line of JSON, in place of the summary.
    """
    if not paths:
        raise InputError("name the data to read, as in: mlxgpt data examples.csv")
    if json:
        from mlxgpt.data.examples import read_examples

        parts = _as_json_lines(read_examples(paths, options))
        while block := "".join(islice(parts, 256)):
            sys.stdout.write(block)
        return

    from mlxgpt.data.summary import summarize_data

    summary = summarize_data(paths, options)
    for sentence in summary.skipped:
        notice(sentence)
    _print_counts(summary)
    for example in summary.samples:
        _print_example(example)


def _as_json_lines(examples: Iterable[Example]) -> Iterator[str]:
    """In parts, so that a document of any size makes one line without being held whole."""
    ending = ""
    for example in examples:
        if isinstance(example, Conversation):
            tools = {"tools": example.tools} if example.tools else {}
            yield ending + json_module.dumps({"messages": example.messages, **tools}) + "\n"
            ending = ""
        else:
            opening = "" if example.continues else ending + '{"text": "'
            yield opening + json_module.dumps(example.text)[1:-1]
            ending = '"}\n'
    yield ending


def _print_counts(summary: "DataSummary") -> None:
    if summary.conversations:
        _print_row("Conversations", f"{summary.conversations:,}")
        _print_row("Answers", f"{summary.answers:,}")
    if summary.documents:
        _print_row("Documents", f"{summary.documents:,}")
    _print_row("Characters", _describe(summary.characters))
    _print_row("Duplicates", f"{summary.duplicates:,}" + (" (kept)" if summary.duplicates else ""))


def _describe(lengths: "Lengths") -> str:
    if lengths.total == lengths.longest:
        return f"{lengths.total:,}"
    return (
        f"{lengths.total:,} (shortest {lengths.shortest:,}, median {lengths.median:,}, "
        f"longest {lengths.longest:,})"
    )


def _print_example(example: Example) -> None:
    stdout.print(f"\n{one_line(example.source)}", style="bold", soft_wrap=True)
    if not isinstance(example, Conversation):
        _print_row("  text", _shorten(example.text))
        return
    for message in example.messages[:_SHOWN_MESSAGES]:
        calls = (f" calls {call['function']['name']}" for call in message.get("tool_calls", ()))
        _print_row(f"  {message['role']}", _shorten(message["content"] + "".join(calls)))
    if len(example.messages) > _SHOWN_MESSAGES:
        _print_row("  …", f"{len(example.messages) - _SHOWN_MESSAGES:,} more messages")


def _shorten(text: str) -> str:
    return one_line(text[:_SHOWN_CHARACTERS]) + ("…" if len(text) > _SHOWN_CHARACTERS else "")


def _print_row(label: str, value: str) -> None:
    stdout.print(f"{label:<15}{value}", soft_wrap=True)
