"""The base of the tokenizers that encode in NumPy."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mlxgpt.tokenizer.base import Tokenizer


class ArrayTokenizer(Tokenizer):
    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._encode(text).tolist()
        return ids

    def encode_array(self, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        return [self._encode(text) for text in texts]

    @abstractmethod
    def _encode(self, text: str) -> NDArray[np.int32]: ...
