"""Finding the assistant's turns in a rendered conversation, whatever the template.

Comparing the renderings of ever longer prefixes takes quadratic time, and fails on templates that
rewrite earlier turns. So the conversation is rendered once with a mark at the end of each message.
"""

import re
from collections.abc import Callable, Sequence

from mlxgpt.errors import InputError
from mlxgpt.tokenizer.base import Message

Render = Callable[[Sequence[Message], bool], str]  # The flag asks for the assistant's header.


def assistant_spans(
    text: str, messages: Sequence[Message], render: Render, endings: re.Pattern[str], mark: str
) -> list[tuple[int, int]]:
    """For each answer: from where generation would begin to just past its end token."""
    marked = [_with_mark(message, f"{mark}{index}{mark}") for index, message in enumerate(messages)]
    ends = _message_ends(text, render(marked, False), mark)
    lead_ins: dict[str, str] = {}  # By role: what comes between its message and an answer.
    spans: list[tuple[int, int]] = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        if (anchor := ends.get(index - 1)) is None:
            start = _start_by_prefix(text, render(messages[:index], True))
        else:
            role = messages[index - 1]["role"]
            if role not in lead_ins or not text.startswith(lead_ins[role], anchor):
                lead_ins[role] = render(marked[:index], True).rpartition(mark)[2]
            lead_in = lead_ins[role]
            start = anchor + shared_length(lead_in, text[anchor : anchor + len(lead_in)])
        ending = endings.search(text, start, ends.get(index + 1, len(text)))
        end = ending.end() if ending else ends.get(index, start)
        _require_tool_calls(message, text[start:end])
        spans.append((start, max(start, end)))
    return spans


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _with_mark(message: Message, mark: str) -> Message:
    """The mark goes inside any trailing space, and never in empty text: templates test for both."""
    content = message["content"]
    words = content.rstrip()
    return {**message, "content": words + mark + content[len(words) :]} if words else message


def _message_ends(text: str, marked_text: str, mark: str) -> dict[int, int]:
    """Where each message ends in `text`. Empty if the marks changed what the template did."""
    parts = marked_text.split(mark)
    if "".join(parts[::2]) != text:
        return {}
    ends, place = {}, 0
    for before, index in zip(parts[::2], parts[1::2], strict=False):
        place += len(before)
        ends[int(index)] = place
    return ends


def _start_by_prefix(text: str, prompt: str) -> int:
    """For an answer with no marked message before it."""
    start = shared_length(prompt, text)
    if prompt[start:].strip():
        raise InputError(
            "the chat template lays out this conversation so that its answers are lost"
        )
    return start


def _require_tool_calls(message: Message, turn: str) -> None:
    for call in message.get("tool_calls", ()):
        if call.get("function", call).get("name", "") not in turn:
            raise InputError("this model's chat template has no place for tool calls")
