"""Finding the assistant's turns in a rendered conversation, whatever the template.

Comparing the renderings of ever longer prefixes takes quadratic time, and fails on templates that
rewrite earlier turns. So the conversation is rendered once with a mark at the end of each message.
"""

import re
from collections.abc import Callable, Sequence
from itertools import accumulate

from mlxgpt.errors import InputError
from mlxgpt.tokenizer.base import Message

Render = Callable[[Sequence[Message], bool], str]  # The flag asks for the assistant's header.

_LOST = "the chat template leaves no way to tell the answers from the rest of this conversation"


def assistant_spans(
    text: str, messages: Sequence[Message], render: Render, endings: re.Pattern[str], mark: str
) -> list[tuple[int, int]]:
    """For each answer: from where generation would begin to just past its end token."""
    layout = _Layout(text, messages, render, mark)
    spans: list[tuple[int, int]] = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            start = layout.answer_start(index)
            end = max(start, layout.ends.get(index, start))
            if ending := endings.search(text, end, layout.ends.get(index + 1, len(text))):
                end = ending.end()
            if start < layout.ends.get(index + 1, end) < end:
                raise InputError(_LOST)  # The next message lies inside this one.
            _require_tool_calls(message, text[start:end])
            spans.append((start, end))
    return spans


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class _Layout:
    def __init__(self, text: str, messages: Sequence[Message], render: Render, mark: str) -> None:
        self._text, self._messages, self._render, self._mark = text, messages, render, mark
        # What lies between a message and an answer, by the message's role and trailing space.
        self._lead_ins: dict[tuple[str, str], str] = {}
        for mark_empty in (True, False):  # Some templates treat an empty message differently.
            self._marked = [
                _with_mark(one, f"{mark}{index}{mark}") if mark_empty or _words(one) else one
                for index, one in enumerate(messages)
            ]
            self.ends = self._message_ends()
            if self.ends:
                break

    def _message_ends(self) -> dict[int, int]:
        """Where each message ends in the text. Empty if the marks changed what the template did."""
        parts = self._render(self._marked, False).split(self._mark)
        if len(parts) == 1 and any(map(_words, self._messages)):
            raise InputError("the chat template leaves out the text of the messages")
        if "".join(parts[::2]) != self._text:
            return {}
        places = accumulate(map(len, parts[::2]))
        return dict(zip(map(int, parts[1::2]), places, strict=False))

    def answer_start(self, index: int) -> int:
        before, own = self.ends.get(index - 1), self.ends.get(index)
        if before is not None and (own is None or before <= own):
            return self._after_lead_in(index, before)
        words = _words(self._messages[index]).lstrip()
        if own is not None and self._text.endswith(words, 0, own):
            return own - len(words)
        prompt = self._render(self._messages[:index], True)
        start = shared_length(prompt, self._text)
        if prompt[start:].strip():
            raise InputError(_LOST)
        return start

    def _after_lead_in(self, index: int, place: int) -> int:
        before = self._messages[index - 1]
        kind = before["role"], before["content"][len(_words(before)) :]
        if kind not in self._lead_ins or not self._text.startswith(self._lead_ins[kind], place):
            prompt = self._render(self._marked[:index], True)
            self._lead_ins[kind] = prompt.rpartition(self._mark)[2]
        lead_in = self._lead_ins[kind]
        return place + shared_length(lead_in, self._text[place : place + len(lead_in)])


def _words(message: Message) -> str:
    return str(message["content"]).rstrip()


def _with_mark(message: Message, mark: str) -> Message:
    """The mark goes before any trailing space, which templates may trim."""
    words = _words(message)
    return {**message, "content": words + mark + message["content"][len(words) :]}


def _require_tool_calls(message: Message, turn: str) -> None:
    for call in message.get("tool_calls", ()):
        if call.get("function", call).get("name", "") not in turn:
            raise InputError("this model's chat template has no place for tool calls")
