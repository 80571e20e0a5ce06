"""Decides from a row's column names what it holds, and turns it into an example."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from mlxgpt.data.example import Conversation, Example, Message, RowError, Text
from mlxgpt.data.json_values import parse_cell
from mlxgpt.data.messages import as_text, is_turn, read_tools, read_turns, turn
from mlxgpt.data_settings import DataSettings

# Column names by the part they play, likeliest first, without case, spaces or punctuation.
_MESSAGES = "messages conversations conversation dialogue dialog chat"
_PROMPT = (
    "instruction prompt question query user human input problem request q usermessage "
    "instructions prompts questions inputs inputtext"
)
_COMPLETION = (
    "completion output response answer assistant reply solution target bot gpt a "
    "assistantmessage completions outputs responses answers targets outputtext"
)
_CONTEXT = "input context question"  # What an instruction is about; it follows the instruction.
_SYSTEM = "system systemprompt systemmessage"
_TEXT = "text content body document"


@dataclass(frozen=True)
class Shape:
    """Which column plays which part."""

    text: str | None = None
    messages: str | None = None
    prompt: str | None = None
    context: str | None = None
    completion: str | None = None
    system: str | None = None
    history: str | None = None
    tools: str | None = None

    @property
    def columns(self) -> list[str]:
        return [column for column in vars(self).values() if column is not None]

    def unused(self, columns: tuple[str, ...]) -> list[str]:
        used = self.columns
        return [column for column in columns if column and column not in used]


def plain_name(column: str) -> str:
    return re.sub(r"[\s_\-.:?*#]+", "", column.casefold())


def named_columns(options: DataSettings) -> list[str]:
    named = [options.text_column, options.messages_column, options.prompt_column]
    return [name for name in (*named, options.completion_column, options.system_column) if name]


@lru_cache(maxsize=64)
def find_shape(columns: tuple[str, ...], options: DataSettings) -> Shape | None:
    by_name = {plain_name(column): column for column in reversed(columns)}

    def named(name: str | None) -> str | None:
        return name if name is None or name in columns else by_name.get(plain_name(name))

    taken = {named(name) for name in named_columns(options)}
    if None in taken:
        return None

    def usual(names: str) -> str | None:
        found = (by_name[name] for name in names.split() if name in by_name)
        column = next((column for column in found if column not in taken), None)
        taken.add(column)
        return column

    if options.text_column:
        return Shape(text=named(options.text_column))
    system, tools = named(options.system_column) or usual(_SYSTEM), usual("tools functions")
    if options.messages_column:
        return Shape(messages=named(options.messages_column), system=system, tools=tools)
    pair_named = options.prompt_column or options.completion_column
    if not pair_named and (messages := usual(_MESSAGES)):
        return Shape(messages=messages, system=system, tools=tools)
    prompt = named(options.prompt_column) or usual(_PROMPT)
    completion = named(options.completion_column) or usual(_COMPLETION)
    if prompt and completion:
        context = None if options.prompt_column else usual(_CONTEXT)
        return Shape(None, None, prompt, context, completion, system, usual("history"), tools)
    # Half of a pair beside a text column could be meant either way, so it takes a flag.
    text = None if prompt or completion or "role" in by_name else usual(_TEXT)
    return Shape(text=text) if text else None


def explain_columns(columns: tuple[str, ...], options: DataSettings) -> str:
    """Why no shape fits these columns, and what to do."""
    listed = ", ".join(repr(column[:40]) for column in columns[:12] if column) or "none"
    present = {plain_name(column) for column in columns}
    for name in named_columns(options):
        if plain_name(name) not in present:
            return f"there is no column {name!r}; the columns are {listed}"
    return (
        f"cannot tell what to learn from the columns {listed}; expected messages, prompt and "
        "completion, question and answer, instruction and output, or text. Name others with "
        "--prompt-column and --completion-column, or --text-column"
    )


def to_example(row: Mapping[str, object], shape: Shape, source: str) -> Example:
    if shape.text is not None:
        text = row[shape.text]
        return Text("" if text is None else as_text(text, repr(shape.text)), source)
    if shape.messages is not None:
        messages = read_turns(row[shape.messages], repr(shape.messages))
    else:
        messages = _read_pair(row, shape)
    if shape.system and row[shape.system] and messages and messages[0]["role"] != "system":
        messages.insert(0, turn("system", row[shape.system], repr(shape.system)))
    if all(message["role"] != "assistant" for message in messages):
        raise RowError("the conversation has no assistant message, so there is nothing to learn")
    return Conversation(messages, read_tools(row[shape.tools]) if shape.tools else None, source)


def _read_pair(row: Mapping[str, object], shape: Shape) -> list[Message]:
    assert shape.prompt is not None and shape.completion is not None
    prompt = _read_side("user", row[shape.prompt], shape.prompt)
    if shape.context and row[shape.context] not in (None, ""):
        context = turn("user", row[shape.context], repr(shape.context))["content"]
        parts = (prompt[-1]["content"], context)
        prompt[-1]["content"] = "\n\n".join(part for part in parts if part.strip())
    history = _read_history(row[shape.history]) if shape.history else []
    return history + prompt + _read_side("assistant", row[shape.completion], shape.completion)


def _read_side(role: str, value: object, column: str) -> list[Message]:
    if isinstance(value, list) and value and is_turn(value[0]):
        return read_turns(value, repr(column))
    if isinstance(value, dict) and "answer_start" in value:  # SQuAD's list of accepted answers.
        accepted = value.get("text") or [""]
        value = accepted[0] if isinstance(accepted, list) else accepted
    return [turn(role, value, repr(column))]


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
