"""Tokenizes examples: conversations, and the pieces of long documents."""

from collections.abc import Sequence

import numpy as np

from mlxgpt.data.example import Conversation, Text
from mlxgpt.errors import InputError
from mlxgpt.tokenizer.base import Tokenizer

# Llama 2's tokenizer and its kin put a space before whatever they are given. A later piece is
# therefore encoded after this character, which no vocabulary joins to its neighbours.
_LEAD_IN = "\U0010fffd"


def encode_pieces(tokenizer: Tokenizer, pieces: Sequence[Text]) -> list[np.ndarray]:
    """Joined, the pieces' ids spell their documents exactly."""
    if not tokenizer.adds_leading_space:
        return tokenizer.encode_array([piece.text for piece in pieces])
    lead_in = len(tokenizer.encode(_LEAD_IN))
    texts = [_LEAD_IN + piece.text if piece.continues else piece.text for piece in pieces]
    return [
        ids[lead_in:] if piece.continues else ids
        for piece, ids in zip(pieces, tokenizer.encode_array(texts), strict=True)
    ]


def encode_conversation(
    tokenizer: Tokenizer, conversation: Conversation
) -> tuple[list[int], list[bool]]:
    """Its ids, and which are scored. If the template refuses it, the error names its row."""
    try:
        return tokenizer.encode_example(conversation.messages, tools=conversation.tools)
    except InputError as error:
        raise InputError(f"{conversation.source}: {error}") from None
