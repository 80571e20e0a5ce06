"""A reply to a request for text, whole or as server-sent events."""

import json
import math
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from typing import Any, ClassVar

from mlxgpt.infer.results import Completion, Token
from mlxgpt.server.errors import ApiError
from mlxgpt.server.generation import Choice, Generations
from mlxgpt.server.schema import GenerationBody
from mlxgpt.tokenizer.base import Tokenizer

Json = dict[str, Any]


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(
        self, body: GenerationBody, model: str, tokenizer: Tokenizer, choices: list[Choice]
    ) -> None:
        self.choices, self.streaming = choices, body.stream
        self._body, self._tokenizer = body, tokenizer
        identity = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._header = {"id": identity, "created": int(time.time()), "model": model}

    @abstractmethod
    def whole_choice(self, index: int, tokens: list[Token], completion: Completion) -> Json: ...

    @abstractmethod
    def opening(self, index: int) -> list[Json]:
        """The parts of a streamed choice that precede its tokens."""

    @abstractmethod
    def parts(self, index: int, event: Token | Completion) -> list[Json]: ...

    async def whole(self, generations: Generations) -> Json:
        tokens: list[list[Token]] = [[] for _ in self.choices]
        while not generations.finished:
            for index, event in await generations.take():
                if isinstance(event, Token):
                    tokens[index].append(event)
        ended = generations.completions
        choices = [
            {"index": index, **self.whole_choice(index, own, ended[index])}
            for index, own in enumerate(tokens)
        ]
        usage = self._usage(ended)
        return {**self._header, "object": self.whole_kind, "choices": choices, "usage": usage}

    async def stream(
        self, generations: Generations, events: list[tuple[int, Token | Completion]]
    ) -> AsyncIterator[str]:
        """`events` are the first ones, which showed that the model accepts the request."""
        lines = [self._line(i, part) for i in range(len(self.choices)) for part in self.opening(i)]
        try:
            while True:
                lines += [self._line(i, part) for i, one in events for part in self.parts(i, one)]
                if generations.finished:
                    break
                if lines:
                    yield "".join(lines)
                lines = []
                events = await generations.take()
            if self._body.stream_options.include_usage:
                lines.append(self._chunk([], self._usage(generations.completions)))
        except Exception as error:  # The status has gone out; clients look for this event instead.
            lines.append(_event(ApiError.of(error).body()))
        yield "".join(lines) + "data: [DONE]\n\n"

    def _line(self, index: int, part: Json) -> str:
        return self._chunk([{"index": index, "logprobs": None, "finish_reason": None, **part}])

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> str:
        counted = {"usage": usage} if self._body.stream_options.include_usage else {}
        return _event({**self._header, "object": self.chunk_kind, "choices": choices, **counted})

    def _usage(self, completions: Mapping[int, Completion]) -> Json:
        one_per_prompt = [completions[i] for i in range(0, len(completions), self._body.n)]
        prompt = sum(completion.prompt_tokens for completion in one_per_prompt)
        cached = sum(completion.cached_tokens for completion in one_per_prompt)
        written = sum(len(completion.token_ids) for completion in completions.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def finite(logprob: float | None) -> float:
    """JSON has no infinity. OpenAI writes -9999 for a token that is out of the question."""
    return logprob if logprob is not None and math.isfinite(logprob) else -9999.0


def _event(value: Json) -> str:
    # Escaping all but ASCII keeps U+2028 and its like from ending a line in some clients.
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"
