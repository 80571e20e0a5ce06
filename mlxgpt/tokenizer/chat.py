"""Conversations to token ids, by way of a model's chat template."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from typing import Protocol

from mlxgpt.errors import InputError
from mlxgpt.tokenizer.history_encoder import HistoryEncoder
from mlxgpt.tokenizer.messages import (
    Guard,
    as_templates_expect,
    require_object_arguments,
    with_call_ids,
    with_optional_fields,
)
from mlxgpt.tokenizer.replies.format import ReplyFormat
from mlxgpt.tokenizer.replies.history import with_calls_shown, without_markup
from mlxgpt.tokenizer.template import ChatTemplate
from mlxgpt.tokenizer.turns import (
    PROBE_CALL,
    REASONING_APART,
    REASONING_INLINE,
    TAG,
    THINKING_SWITCHES,
    WITHOUT_TOOLS,
    Example,
    Message,
    ReasoningStyle,
    Render,
    Tools,
    TurnLayout,
    Variables,
    any_of,
    keeping_last,
    reasoning_field,
)

_QUESTION, _ANSWER = "\U000f0000", "\U000f0001"
_ASKING = {"role": "user", "content": _QUESTION}
_PROBE = [_ASKING, {"role": "assistant", "content": _ANSWER}, _ASKING]
_OWN_VARIABLES = ("self", "messages", "tools", "documents", "add_generation_prompt")
_WRITTEN_BY_MODEL = re.compile("think|thought|</?tool_call>", re.IGNORECASE)


def _call_probe(call_id: str | None) -> list[Message]:
    call = {key: value for key, value in (PROBE_CALL | {"id": call_id}).items() if value}
    result = {"role": "tool", "content": _ANSWER} | ({"tool_call_id": call_id} if call_id else {})
    return [_ASKING, {"role": "assistant", "content": "", "tool_calls": [call]}, result]


class Vocabulary(Protocol):
    """What a chat format needs of its tokenizer."""

    special_ids: dict[str, int]
    named_tokens: dict[str, str]
    end_ids: list[int]
    end_id: int

    @cached_property
    def special_pattern(self) -> re.Pattern[str]: ...

    @cached_property
    def stop_ids(self) -> frozenset[int]: ...

    @property
    def lead_in(self) -> str: ...

    def encode(self, text: str, *, literal: bool = False) -> list[int]: ...

    def spelling(self, token_id: int) -> str: ...

    def template_for(self, tools: Tools) -> str: ...


class ChatFormat:
    def __init__(self, tokenizer: Vocabulary) -> None:
        self._tokenizer = tokenizer
        self._specials = tokenizer.special_pattern
        self._templates: dict[str, ChatTemplate] = {}
        self._history = HistoryEncoder(tokenizer.encode, tokenizer.special_ids, self._specials)

    @cached_property
    def turn_end_id(self) -> int | None:
        """The special token at which an answer is over."""
        at_the_end, between_turns = self._closings
        # Prefer a token that the model lists as an end. It need not come first after the answer,
        # and where the template closes nothing (GLM), it is the one that opens the next turn.
        known = (i for i in between_turns if i in self._tokenizer.end_ids)
        return next(
            chain((i for i in known if i in at_the_end or not at_the_end), at_the_end), None
        )

    @property
    def closes_with_end_token(self) -> bool:
        return any(i in self._tokenizer.end_ids for i in chain(*self._closings))

    @cached_property
    def reasoning_style(self) -> ReasoningStyle:
        return ReasoningStyle.probe(partial(self._render, None))

    @property
    def knows_reasoning(self) -> bool:
        return bool(self.reasoning_style.field) or "think>" in self._tokenizer.template_for(None)

    def thinking_switches(self) -> dict[str, object]:
        """The template variables that keep the prompt from closing the reasoning block."""

        def is_closed(**switches: object) -> bool:
            try:
                prompt = self._render(None, [_ASKING], True, **switches)
            except InputError:
                return True
            return prompt.rstrip().endswith(self.reasoning_style.tags[-1])

        options = (
            ({name: value} for name, value in THINKING_SWITCHES.items()) if is_closed() else ()
        )
        return next((switches for switches in options if not is_closed(**switches)), {})

    def encode_prompt(
        self, messages: Sequence[Message], tools: Tools, variables: Variables
    ) -> list[int]:
        if tools and self._ignores_tools:
            raise InputError("this model's chat template has no place for tools")
        if taken := variables.keys() & {*_OWN_VARIABLES, *self._tokenizer.named_tokens}:
            raise InputError(f"the chat template's variable {min(taken)!r} cannot be set")
        guard, prepared, tools = self._prepare(messages, tools, variables)
        try:
            text = self._prompt_text(prepared, tools, guard.disguise(variables, self._specials))
        except InputError:
            require_object_arguments(messages)
            raise
        return self._encode(text, guard)

    def _prompt_text(self, messages: Sequence[Message], tools: Tools, variables: Variables) -> str:
        if any("tool_calls" in message for message in messages):
            messages = with_calls_shown(messages, self.reply_format)
        try:
            return self._renderer(tools, variables)(messages, True)
        except InputError:
            if not tools:
                raise
            return self._renderer(list(map(with_optional_fields, tools)), variables)(messages, True)

    def encode_examples(self, messages: Sequence[Message], tools: Tools) -> Iterator[Example]:
        if tools and self._ignores_tools:
            raise InputError(f"the chat template has no place for tools; {WITHOUT_TOOLS}")
        guard, messages, tools = self._prepare(messages, tools)
        render = keeping_last(self._renderer(tools))  # The last turn is the whole conversation.
        layout = self._layout(render)
        ids, scored, texts = list[int](), list[bool](), list[str]()
        can_extend = False
        for turn in layout.turns(messages):
            texts = texts if turn.continues else []
            texts.append(turn.prompt)
            if turn.continues and can_extend:
                prompt, _ = self._encode_after(texts[-2], turn.prompt, guard)
            else:
                if ids:
                    yield ids, scored
                ids, scored, prompt = [], [], self._encode("".join(texts), guard)
            answer, can_extend = self._encode_after("".join(texts[-2:]), turn.answer, guard)
            ids += prompt + answer
            scored += [False] * len(prompt) + [True] * len(answer)
            texts.append(turn.answer)
        whole, text = render(messages, False), "".join(texts)
        rest = whole[len(text) :] if whole.startswith(text) else ""
        if rest:
            ids += (
                self._encode_after(texts[-1], rest, guard)[0] if ids else self._encode(rest, guard)
            )
        yield ids, scored + [False] * (len(ids) - len(scored))

    @cached_property
    def _ignores_tools(self) -> bool:
        with suppress(InputError):
            offered = [{"type": "function", "function": {"name": "f"}}]
            return self._render(offered, [_ASKING], True) == self._render(None, [_ASKING], True)
        return False

    @cached_property
    def _accepted_ids(self) -> tuple[bool, bool]:
        """Whether the template takes a call with no id, and one with a long id.

        Mistral's take only ids of nine characters, and most data has OpenAI's or none.
        """

        def renders(call_id: str | None) -> bool:
            with suppress(InputError):
                return bool(self._render(None, _call_probe(call_id), False))
            return False

        return (renders(None), renders("call_0123456789")) if renders("call00001") else (True, True)

    def _accepts_id(self, call_id: object) -> bool:
        return isinstance(call_id, str) and (len(call_id) == 9 or self._accepted_ids[1])

    def token_spelt_in(self, message: Message) -> str | None:
        is_answer = message["role"] == "assistant"
        found = (self._not_answer_markup if is_answer else self._specials).search(
            message["content"]
        )
        return found[0] if found else None

    def _prepare(
        self, messages: Sequence[Message], tools: Tools, variables: Variables | None = None
    ) -> tuple[Guard, list[Message], Tools]:
        if not messages:
            raise InputError("a conversation needs at least one message")
        tidy = [self._without_markup(as_templates_expect(message)) for message in messages]
        if any("tool_calls" in message for message in tidy) and not all(self._accepted_ids):
            tidy = with_call_ids(tidy, self._accepts_id)
        guard = Guard([tidy, tools, variables])
        disguised = [self._disguised(message, guard) for message in tidy]
        return guard, disguised, guard.disguise(tools or None, self._specials)

    def _without_markup(self, message: Message) -> Message:
        """A model's own raw reply may be given back as history."""
        if message["role"] != "assistant" or not TAG.search(message["content"]):
            return message
        # A template with no field for reasoning takes it as part of the text, as it was written.
        if self.reasoning_style.field or REASONING_APART in self._tokenizer.template_for(None):
            return without_markup(message, self.reply_format, self._usual_prompt)
        return message

    @cached_property
    def _usual_prompt(self) -> str:
        with suppress(InputError):
            return self._render(None, [_ASKING], True)
        return ""

    @cached_property
    def reply_format(self) -> ReplyFormat:
        def written(answer: Message, tools: Tools) -> str:
            layout = self._layout(self._renderer(tools))
            (turn,) = layout.turns([_ASKING, {"role": "assistant", **answer}])
            return self._stops.sub("", turn.answer)

        def is_token(text: str) -> bool:
            return text in map(self._tokenizer.spelling, self._tokenizer.encode(text))

        template = self._tokenizer.template_for([PROBE_CALL])
        return ReplyFormat.probe(template, self.reasoning_style, is_token, written)

    def _layout(self, render: Render) -> TurnLayout:
        return TurnLayout(render, self.reasoning_style, self._stops, *self._ends)

    def _disguised(self, message: Message, guard: Guard) -> Message:
        """Guards each special token's spelling, except reasoning and call tags in an answer."""
        safe: Message = guard.disguise(message, self._specials)
        if message["role"] != "assistant" or safe["content"] == message["content"]:
            return safe
        return {**safe, "content": guard.disguise(message["content"], self._not_answer_markup)}

    @cached_property
    def _not_answer_markup(self) -> re.Pattern[str]:
        tokenizer = self._tokenizer
        turn_ends = {*chain(*self._closings), *tokenizer.stop_ids}
        reasoning_tags = self.reasoning_style.tags
        return any_of(
            token
            for token, token_id in tokenizer.special_ids.items()
            if not _WRITTEN_BY_MODEL.search(token)
            and (token not in reasoning_tags or token_id in turn_ends)
        )

    def _renderer(self, tools: Tools, variables: Variables | None = None) -> Render:
        def spelt(message: Message) -> Message:
            reasoning, style = reasoning_field(message), self.reasoning_style
            if not reasoning or style.field in message.keys() - {"content"}:
                return message
            if REASONING_INLINE in self._tokenizer.template_for(None):
                text = style.opening + reasoning + style.closing + message["content"]
                return {**message, "content": text}
            return style.with_reasoning(message, reasoning)

        def render(messages: Sequence[Message], prompt: bool) -> str:
            return self._render(tools, list(map(spelt, messages)), prompt, **variables or {})

        return render

    def _render(
        self, tools: Tools, messages: Sequence[Message], prompt: bool, /, **switches: object
    ) -> str:
        source = self._tokenizer.template_for(tools)
        if source not in self._templates:
            self._templates[source] = ChatTemplate(source)
        return self._templates[source].render(
            messages=messages,
            tools=tools,
            documents=None,
            add_generation_prompt=prompt,
            **self._tokenizer.named_tokens,
            **switches,
        )

    @cached_property
    def _closings(self) -> tuple[list[int], list[int]]:
        """The special tokens that follow a last answer, and those that follow an earlier one."""
        try:
            last, earlier = (self._render(None, _PROBE[:count], False) for count in (2, 3))
        except InputError:  # A broken template is reported when a chat needs it.
            return [], []
        return self._specials_after_answer(last), self._specials_after_answer(earlier)

    def _specials_after_answer(self, text: str) -> list[int]:
        after = text.partition(_ANSWER)[2].partition(_QUESTION)[0]
        return [self._tokenizer.special_ids[token] for token in self._specials.findall(after)]

    @cached_property
    def _stops(self) -> re.Pattern[str]:
        return any_of(map(self._tokenizer.spelling, self._tokenizer.stop_ids))

    @cached_property
    def _ends(self) -> tuple[str, str]:
        """The end tokens for an answer and for a tool call, should the template give none."""
        end_id = self._tokenizer.end_id if self.turn_end_id is None else self.turn_end_id
        answer_end, stops = self._tokenizer.spelling(end_id), []
        with suppress(InputError):
            text = self._render(None, _call_probe("call00001"), False)
            stops = self._stops.findall(text.partition(_QUESTION)[2].partition(_ANSWER)[0])
        return answer_end, stops[-1] if stops else answer_end

    def _encode_after(self, before: str, text: str, guard: Guard) -> tuple[list[int], bool]:
        """The ids that follow those of `before`, and whether the two would tokenize so together.

        Tokens never span a special one, so only the stretch from the last of those matters.
        """
        last_special = max((match.start() for match in self._specials.finditer(before)), default=0)
        context = before[last_special:]
        known, joined = self._encode(context, guard), self._encode(context + text, guard)
        if joined[: len(known)] == known:
            return joined[len(known) :], True
        lead_in = self._tokenizer.lead_in
        return self._encode(lead_in + text, guard)[len(self._tokenizer.encode(lead_in)) :], False

    def _encode(self, text: str, guard: Guard) -> list[int]:
        encode = self._history.encode
        if not guard.is_in(text):
            return encode(text)
        ids: list[int] = []
        trusted: list[str] = []
        for part in self._specials.split(text):
            if guard.is_in(part):
                ids += encode("".join(trusted))
                ids += self._tokenizer.encode(guard.restore(part), literal=True)
                trusted.clear()
            else:
                trusted.append(part)
        return ids + encode("".join(trusted))
