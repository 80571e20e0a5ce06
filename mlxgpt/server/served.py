"""The one model that a server offers: its names, and what fits in it."""

import reprlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlxgpt.infer.worker import Worker
from mlxgpt.server.errors import ApiError
from mlxgpt.tokenizer.base import Message, Tools

# Several times what any real text averages. Longer input is refused without being tokenized.
_MOST_CHARACTERS_PER_TOKEN = 32


class Served:
    def __init__(self, worker: Worker, source: str) -> None:
        self.worker, self.tokenizer = worker, worker.tokenizer
        self.context = worker.architecture.context
        folder = Path(worker.name)  # Clients have no need to know where it is kept.
        self.name = folder.resolve().name if folder.is_dir() else worker.name
        self._aliases = {"", "default", source}
        self._created = int(time.time())
        names, active = worker.call(lambda m: (list(m.adapters.names), m.adapters.active)).result()
        self._adapters: dict[str, str | None] = {self.name: active}
        if names:
            self._adapters[f"{self.name}:base"] = None
            self._adapters |= {f"{self.name}:{name}": name for name in names}

    @property
    def names(self) -> list[str]:
        return list(self._adapters)

    def resolve(self, asked: str) -> tuple[str, str | None]:
        """A model's listed name and its adapter. What a request says is only ever a key here."""
        name = self.name if asked in self._aliases else asked
        if name not in self._adapters:
            message = f"There is no model {reprlib.repr(asked)}. Use {' or '.join(self.names)}."
            raise ApiError(404, message, code="model_not_found", param="model")
        return name, self._adapters[name]

    def card(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "mlxgpt"}

    def encode_text(self, text: str | list[int], param: str) -> list[int]:
        if isinstance(text, str):
            self._require_room(len(text) // _MOST_CHARACTERS_PER_TOKEN, param)
            text = [*self.tokenizer.start_ids, *self.tokenizer.encode(text)]
        self._require_room(len(text), param)
        return text

    def encode_chat(self, messages: Sequence[Message], tools: Tools) -> list[int]:
        if not self.tokenizer.has_chat_template:
            message = f"{self.name} has no chat template. Use /v1/completions."
            raise ApiError(400, message, param="messages")
        characters = sum(len(message["content"]) for message in messages)
        self._require_room(len(messages) + characters // _MOST_CHARACTERS_PER_TOKEN, "messages")
        ids = self.tokenizer.encode_chat(messages, tools=tools)
        self._require_room(len(ids), "messages")
        return ids

    def _require_room(self, tokens: int, param: str) -> None:
        if tokens > self.context:
            message = (
                f"This model's maximum context length is {self.context} tokens, "
                f"and the request has at least {tokens}."
            )
            raise ApiError(400, message, code="context_length_exceeded", param=param)
