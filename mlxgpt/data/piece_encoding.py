"""Tokenizes the pieces of long documents so that, joined, they spell the documents exactly."""

from collections.abc import Sequence

import numpy as np

from mlxgpt.data.example import Text
from mlxgpt.tokenizer.base import Tokenizer

# Llama 2's tokenizer and its kin put a space before whatever they are given. A later piece is
# therefore encoded after this character, which no vocabulary joins to its neighbours.
_LEAD_IN = "\U0010fffd"


def encode_pieces(tokenizer: Tokenizer, pieces: Sequence[Text]) -> list[np.ndarray]:
    if not tokenizer.adds_leading_space:
        return tokenizer.encode_array([piece.text for piece in pieces])
    lead_in = len(tokenizer.encode(_LEAD_IN))
    texts = [_LEAD_IN + piece.text if piece.continues else piece.text for piece in pieces]
    return [
        ids[lead_in:] if piece.continues else ids
        for piece, ids in zip(pieces, tokenizer.encode_array(texts), strict=True)
    ]
