"""Makes a conversation from a row's prompt and answer columns."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from mlxgpt.data.example import ROLES, Message, RowError
from mlxgpt.data.rows import advice
from mlxgpt.data.rows import columns as known
from mlxgpt.data.rows.formatted import parse_pair, without_end_token
from mlxgpt.data.rows.json_values import as_json, as_text, as_typed, parse_cell
from mlxgpt.data.rows.messages import TurnReader, is_turn, turn
from mlxgpt.data.rows.shapes import Shape
from mlxgpt.data.rows.tool_calls import Tool, answer_as_calls
from mlxgpt.settings.data import DataSettings

Cells = Mapping[str, object]

_TURNS_AS_TEXT = re.compile(r"""(\[\s*)?\{\s*["'](role|content|from)["']\s*:""")
_LETTERED = re.compile(r"\(?([A-Za-z]) ?[).:]")


@dataclass(frozen=True)
class PairReader:
    shape: Shape
    turns: TurnReader
    options: DataSettings

    def read(self, row: Cells, tools: list[Tool] | None) -> tuple[list[Message], bool]:
        """The messages, and whether the two columns were the output of a chat template."""
        shape, was_templated = self.shape, False
        assert shape.completion is not None
        prompt = self._prompt(row)
        if shape.context and row[shape.context] not in (None, ""):
            parts = (prompt[-1]["content"], as_typed(row[shape.context], repr(shape.context)))
            prompt[-1]["content"] = "\n\n".join(part for part in parts if part.strip())
        answer = self._answer(row[shape.completion], shape.completion, prompt, tools)
        cut = len(prompt) + (answer[0]["role"] == "system" != prompt[0]["role"])
        if answer[cut - len(prompt) : cut] == prompt:  # Preference data repeats the prompt here.
            prompt, answer = answer[:cut], answer[cut:]
        elif isinstance(row[shape.prompt[0]], str) and len(prompt) == len(answer) == 1:
            if formatted := parse_pair(prompt[0]["content"], answer[0]["content"]):
                (*prompt, last), was_templated = formatted[0], formatted[1].uses_tokens
                answer = [answer[0] | last]
            else:
                answer[0]["content"] = without_end_token(answer[0]["content"])
        for message in prompt:
            if message["role"] == "assistant":
                message["weight"] = 0
        history = _read_history(row[shape.history]) if shape.history else []
        prompt = prompt or [turn("user", "", "the prompt")]
        start = int(prompt[0]["role"] == "system")
        return prompt[:start] + history + prompt[start:] + answer, was_templated

    def _prompt(self, row: Cells) -> list[Message]:
        columns = self.shape.prompt
        if len(columns) > 1:
            lines = (_as_labelled(c, row[c]) for c in columns if row[c] not in (None, "", []))
            return [turn("user", "\n".join(lines), "the prompt")]
        value, what = row[columns[0]], repr(columns[0])
        if turns := as_turns(value):
            return self.turns.read_turns(turns, what)
        if _are_numbers(value):
            if not self.options.prompt_column:  # They may be token ids.
                raise RowError(
                    f"{what} holds a list of numbers, not text; to show it as it is, name the "
                    "prompt's columns with --prompt-column"
                )
            value = as_json(value, what)
        return [turn("user", value, what)]

    def _answer(
        self, value: object, column: str, prompt: list[Message], tools: list[Tool] | None
    ) -> list[Message]:
        turns, what = as_turns(value), repr(column)
        # A string with some other dialogue in it may be the very text that the model is to write.
        follows = turns and (role_of(turns[0]) == "assistant" or prompt[-1] in turns)
        if follows or (turns and not isinstance(value, str)):
            return self.turns.read_turns(turns, what)
        if tools and (calls := answer_as_calls(value, tools)):
            return [{"role": "assistant", "content": "", "tool_calls": calls}]
        if isinstance(value, dict) and "answer_start" in value:  # SQuAD's accepted answers.
            accepted = value.get("text") or [""]
            value = accepted[0] if isinstance(accepted, list) else accepted
        elif isinstance(value, list):
            value = self._from_list(value, column)
        return [turn("assistant", value, what)]

    def _from_list(self, items: list[object], column: str) -> object:
        """The items may be alternatives, or the parts of one answer. Labels are always parts."""
        choice = self.options.list_answers or (self.shape.classifies and "joined")
        if choice == "json":
            return as_json(items, repr(column))
        if choice == "first" or not items:
            return items[0] if items else ""
        if choice == "joined":
            return ", ".join(as_text(item, f"an item in {column!r}") for item in items)
        raise advice.list_answer(column, items)


def as_turns(value: object) -> list[Any] | None:
    """The turns in a prompt or an answer that is made of them. A CSV holds them as a string."""
    if isinstance(value, str):
        if not _TURNS_AS_TEXT.match(value):
            return None
        with suppress(RowError):
            value = parse_cell(value, "")
    if isinstance(value, dict):  # One message, or else an object to be learned as JSON.
        has_content = not value.keys().isdisjoint(("content", "value", "tool_calls"))
        return [value] if has_content and role_of(value) in ("user", "assistant") else None
    return value if isinstance(value, list) and value and is_turn(value[0]) else None


def role_of(item: dict[str, Any]) -> str | None:
    return ROLES.get(str(item.get("role", item.get("from"))))


def _as_labelled(column: str, value: object) -> str:
    """One column's lines in a prompt of several: `Name: value`, or a line for each choice."""
    what, are_choices = repr(column), known.last_word(column) in ("choices", "options")
    if are_choices and isinstance(value, str) and value.startswith(('["', '{"')):
        with suppress(RowError):
            value = parse_cell(value, what)
    if isinstance(value, dict) and value.keys() == {"label", "text"}:  # ARC's choices.
        labels, texts = value["label"], value["text"]
        if isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts):
            pairs = zip(labels, texts, strict=True)
            return "\n".join(f"{label}: {as_text(text, what)}" for label, text in pairs)
    if isinstance(value, list):
        if are_choices and len(value) <= len(ascii_uppercase):
            return "\n".join(_lettered([as_text(choice, what) for choice in value]))
        lines = (as_text(item, what) for item in value)
        value = as_json(value, what) if _are_numbers(value) else "\n".join(lines)
    return as_text(value, what) if column.isdecimal() else f"{column}: {as_text(value, what)}"


def _are_numbers(value: object) -> bool:
    return (
        isinstance(value, list) and bool(value) and all(isinstance(n, int | float) for n in value)
    )


def _lettered(choices: list[str]) -> list[str]:
    """Choices that have their letters already, as in `A)32`, stay as they are."""
    pairs = list(zip(ascii_uppercase, choices, strict=False))
    if all((own := _LETTERED.match(text)) and own[1].upper() == letter for letter, text in pairs):
        return choices
    return [f"{letter}: {text}" for letter, text in pairs]


def _read_history(value: object) -> list[Message]:
    """Alpaca's earlier exchanges: a list of [prompt, answer] pairs."""
    pairs = parse_cell(value or [], "history")
    if not isinstance(pairs, list) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise RowError("history should be a list of [prompt, answer] pairs")
    return [
        turn(role, content, "history")
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
