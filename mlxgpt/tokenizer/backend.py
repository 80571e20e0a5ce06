"""One face for the two APIs of the `tokenizers` library: 0.23, which mlx-lm needs, and 1.x."""

import threading
from collections.abc import Sequence
from typing import Any

from mlxgpt.errors import InputError
from mlxgpt.tokenizer.base import utf8


class Backend:
    def __init__(self, definition: bytes, source: str) -> None:
        import tokenizers

        try:
            loaded: Any = tokenizers.Tokenizer.from_str(definition.decode("utf-8-sig"))
            self.compiled = hasattr(loaded, "compile")
            # Some files ask for padding or truncation, which would silently change the text.
            if self.compiled:
                loaded.padding = loaded.truncation = None
                self._tokenizer = loaded.compile()
                added = self._tokenizer.added_tokens
            else:
                loaded.no_padding()
                loaded.no_truncation()
                self._tokenizer = loaded
                added = loaded.get_added_tokens_decoder()
        except Exception as error:  # 0.23 raises nothing narrower.
            raise InputError(f"{source} is not a usable tokenizer: {error}") from None
        self.added: dict[int, str] = {i: token.content for i, token in added.items()}
        self.special_ids = {token.content: i for i, token in added.items() if token.special}
        self.vocab_size: int = max(
            self._tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1
        )
        self._mode_lock = threading.Lock()

    def token(self, token_id: int) -> str:
        known = 0 <= token_id < self.vocab_size
        return (self._tokenizer.id_to_token(token_id) or "") if known else ""

    def token_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def encode(
        self, texts: Sequence[str], *, specials: bool = False, framed: bool = False
    ) -> list[list[int]]:
        """`specials` turns their spellings into tokens; `framed` adds those around a document."""
        for text in texts:
            if not text.isascii():
                utf8(text)
        if self.compiled:
            encodings = self._tokenizer.encode_batch(
                texts, add_special_tokens=framed, encode_special_tokens=not specials
            )
        else:
            with self._mode_lock:  # In 0.23 the mode belongs to the object, not to the call.
                self._tokenizer.encode_special_tokens = not specials
                encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=framed)
        return [encoding.ids for encoding in encodings]
