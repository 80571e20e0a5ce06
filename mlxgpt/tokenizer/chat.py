"""Conversations to token ids, by way of a model's chat template."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from mlxgpt.errors import InputError
from mlxgpt.tokenizer.base import Message, Tokenizer, Tools
from mlxgpt.tokenizer.guard import Guard
from mlxgpt.tokenizer.template import ChatTemplate
from mlxgpt.tokenizer.turns import Render, assistant_spans, shared_length

_PROBE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "\U000f0000"}]


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self.spellings = _any_of(list(tokenizer.special_ids))

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._source)

    @cached_property
    def turn_end_id(self) -> int | None:
        """The special token with which the template closes an answer."""
        with suppress(InputError):  # A broken template is reported when a chat needs it.
            after = self._render(None, _PROBE, False).partition(_PROBE[1]["content"])[2]
            if closing := self.spellings.search(after):
                return self._tokenizer.special_ids[closing[0]]
        return None

    @cached_property
    def _endings(self) -> re.Pattern[str]:
        stop_ids = self._tokenizer.stop_ids
        return _any_of([token for token, i in self._tokenizer.special_ids.items() if i in stop_ids])

    def encode_prompt(self, messages: Sequence[Message], tools: Tools) -> list[int]:
        guard, messages, render = self._prepare(messages, tools)
        return self._encode(render(messages, True), guard)

    def encode_example(
        self, messages: Sequence[Message], tools: Tools
    ) -> tuple[list[int], list[bool]]:
        guard, messages, render = self._prepare(messages, tools)
        text = render(messages, False)
        spans = assistant_spans(text, messages, render, self._endings, guard.unused_character())
        ids = self._encode(text, guard)
        tokens_before = self._token_counter(text, ids, guard)
        scored = [False] * len(ids)
        for start, end in spans:
            first, last = tokens_before(start), tokens_before(end)
            scored[first:last] = [True] * (last - first)
        if spans and messages[-1]["role"] == "assistant" and self.turn_end_id is None:
            # The template has no end token, and without one the model would never stop.
            return [*ids[:last], self._tokenizer.end_id], [*scored[:last], True]
        return ids, scored

    def _prepare(
        self, messages: Sequence[Message], tools: Tools
    ) -> tuple[Guard, list[Message], Render]:
        if not messages:
            raise InputError("a conversation needs at least one message")
        if tools and "tools" not in self._source:
            raise InputError("this model's chat template has no place for tools")
        conversation = [[_as_templates_expect(message) for message in messages], tools or None]
        guard = Guard(self.spellings, conversation)
        disguised_messages, disguised_tools = guard.disguise(conversation)
        return guard, disguised_messages, partial(self._render, disguised_tools)

    def _render(self, tools: Tools, messages: Sequence[Message], prompt: bool) -> str:
        return self._template.render(
            messages=messages,
            tools=tools,
            documents=None,
            add_generation_prompt=prompt,
            **self._tokenizer.named_tokens,
        )

    def _encode(self, text: str, guard: Guard) -> list[int]:
        tokenizer = self._tokenizer
        if not guard.is_in(text):
            return tokenizer.encode_with_specials(text)
        ids: list[int] = []
        trusted: list[str] = []
        for part in self.spellings.split(text):
            if guard.is_in(part):
                ids += tokenizer.encode_with_specials("".join(trusted))
                ids += tokenizer.encode(guard.restore(part))
                trusted.clear()
            else:
                trusted.append(part)
        return ids + tokenizer.encode_with_specials("".join(trusted))

    def _token_counter(self, text: str, ids: list[int], guard: Guard) -> Callable[[int], int]:
        """A function from a place in `text` to the number of whole tokens before it.

        Special tokens are landmarks in both, so only the stretch after the last is encoded again.
        """
        places, indices, index = [0], [0], -1
        for match in self.spellings.finditer(text):
            with suppress(ValueError):  # A token that matches only as a whole word.
                index = ids.index(self._tokenizer.special_ids[match[0]], index + 1)
                places.append(match.start())
                indices.append(index)

        def tokens_before(place: int) -> int:
            landmark = bisect_right(places, place) - 1
            first = indices[landmark]
            if places[landmark] == place:
                return first
            stretch = self._encode(text[places[landmark] : place], guard)
            return first + shared_length(stretch, ids[first : first + len(stretch)])

        return tokens_before


def _any_of(spellings: list[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, spellings), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _as_templates_expect(message: Message) -> Message:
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
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"])}}
    return call
