"""Bulk encoding that asks the library once for each distinct word.

tokenizers 1.x does this itself. Under 0.23 it makes preparing a corpus several times faster.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

# Under byte_level.WORD_PATTERN, no token reaches back past a space that comes before a word.
_BEFORE_WORD = re.compile(r" (?=\S)")
_MOST_WORDS = 500_000
_MOST_CHARACTERS = 8 * 10**6


class WordCache:
    def __init__(self, encode: Callable[[Sequence[str]], list[list[int]]]) -> None:
        self._encode = encode
        self._packed_ids: dict[str, bytes] = {}  # Of each word, with the space before it.
        self._characters = 0

    def encode(self, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        if len(self._packed_ids) > _MOST_WORDS or self._characters > _MOST_CHARACTERS:
            self._packed_ids, self._characters = {}, 0
        known = self._packed_ids
        split = [_BEFORE_WORD.split(text) for text in texts]
        firsts = self._packed([words.pop(0) for words in split])
        new = list(set().union(*split).difference(known))
        known.update(zip(new, self._packed([f" {word}" for word in new]), strict=True))
        self._characters += sum(map(len, new))
        return [
            np.frombuffer(bytearray(first) + b"".join(map(known.__getitem__, words)), np.int32)
            for first, words in zip(firsts, split, strict=True)
        ]

    def _packed(self, texts: Sequence[str]) -> list[bytes]:
        return [np.array(ids, np.int32).tobytes() for ids in self._encode(texts)]
