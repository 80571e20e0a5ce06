"""Prepares messages for a chat template."""

import json
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from mlxgpt.errors import InputError
from mlxgpt.tokenizer.turns import Message

_PRIVATE_USE = range(0xF0000, 0x10FFFE)


class Guard:
    """Keeps a special token's spelling inside a message from being tokenized as that token.

    Before the template runs, the spelling's first character is swapped for a private-use one. It
    is swapped back afterwards, and that stretch of text is encoded as ordinary letters.
    """

    def __init__(self, conversation: object) -> None:
        text = json.dumps(conversation, ensure_ascii=False, default=dict)
        used = set() if text.isascii() else set(text)
        self._unused = (chr(code) for code in _PRIVATE_USE if chr(code) not in used)
        self._stand_ins: dict[str, str] = {}

    def _unused_character(self) -> str:
        if (character := next(self._unused, None)) is None:
            raise InputError("the conversation uses every private-use character")
        return character

    def disguise(self, value: Any, spellings: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            found = 1
            while found:  # One spelling may overlap another.
                value, found = spellings.subn(self._swap_first, value)
            return value
        each = partial(self.disguise, spellings=spellings)
        if isinstance(value, Mapping):
            return {each(key): each(item) for key, item in value.items()}
        return list(map(each, value)) if isinstance(value, list | tuple) else value

    def _swap_first(self, match: re.Match[str]) -> str:
        first, rest = match[0][0], match[0][1:]
        if first not in self._stand_ins:
            self._stand_ins[first] = self._unused_character()
        return self._stand_ins[first] + rest

    def is_in(self, text: str) -> bool:
        return any(stand_in in text for stand_in in self._stand_ins.values())

    def restore(self, text: str) -> str:
        for original, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, original)
        return text


def as_templates_expect(message: Message) -> Message:
    """OpenAI sends a tool call's arguments as a JSON string, and its content as null."""
    if not isinstance(message.get("role"), str) or not isinstance(
        message.get("content") or "", str
    ):
        raise InputError("each message needs a role and text content")
    tidy = {**message, "content": message.get("content") or ""}
    if calls := tidy.pop("tool_calls", None):
        tidy["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return tidy


def _with_parsed_arguments(call: Any) -> Any:
    with suppress(LookupError, TypeError, ValueError, RecursionError):
        function = call["function"]
        text = "{}" if function["arguments"] == "" else function["arguments"]
        return {**call, "function": {**function, "arguments": json.loads(text)}}
    return call


def require_object_arguments(messages: Sequence[Message]) -> None:
    """Explains why a template failed. Many show any text as arguments, so nothing asks earlier."""
    for number, message in enumerate(messages, 1):
        for call in message.get("tool_calls") or ():
            function = call.get("function") if isinstance(call, Mapping) else None
            if isinstance(function, Mapping) and (fault := _fault_in(function.get("arguments"))):
                # The server merges and adds messages, so an id tells the place better.
                place = f"id {call['id']!r:.80}" if call.get("id") else f"message {number}"
                raise InputError(
                    f"the arguments of the call to {function.get('name')!r:.80} ({place}) are "
                    f"{fault}; this model's chat template needs a JSON object"
                ) from None


def _fault_in(arguments: object) -> str | None:
    try:
        value = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments or {}
    except (ValueError, RecursionError) as error:
        return f"not valid JSON ({error})"
    return None if isinstance(value, Mapping) else f"{arguments!r:.40}"


def with_optional_fields(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """For a template that fails on a tool that OpenAI takes, such as one without a description."""
    if not isinstance(tool, Mapping) or not isinstance(function := tool.get("function"), Mapping):
        return tool
    blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
    filled = {**function, **{k: v for k, v in blank.items() if not function.get(k)}}
    with suppress(AttributeError, LookupError, TypeError):  # The template will name the fault.
        schema = filled["parameters"]
        properties = {name: _with_text_default(one) for name, one in schema["properties"].items()}
        filled["parameters"] = {**schema, "properties": properties}
    return {**tool, "function": filled}


def _with_text_default(schema: Any) -> Any:
    """gpt-oss's template joins the default of a choice to a string, so it fails on 1 or null."""
    is_choice = isinstance(schema, Mapping) and (schema.get("enum") or schema.get("oneOf"))
    if not is_choice or isinstance(schema.get("default", ""), str):
        return schema
    return {**schema, "default": json.dumps(schema["default"], ensure_ascii=False)}


def with_call_ids(messages: Sequence[Message], accepts: Callable[[object], bool]) -> list[Message]:
    """Numbers the tool calls whose ids a template refuses, and the results that answer them."""
    renamed: list[Message] = []
    unanswered, count = deque[tuple[object, str]](), 0  # Each call's own id, and its new one.
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered.clear()
            numbered = []
            for call in calls:
                count += 1
                new = call["id"] if accepts(call.get("id")) else f"call{count:05}"
                unanswered.append((call.get("id"), new))
                numbered.append({**call, "id": new})
            renamed.append({**message, "tool_calls": numbered})
        elif message["role"] == "tool" and unanswered:
            own = message.get("tool_call_id")
            answered = next((pair for pair in unanswered if pair[0] == own), unanswered[0])
            unanswered.remove(answered)
            renamed.append({**message, "tool_call_id": answered[1]})
        else:
            renamed.append(message)
    return renamed
