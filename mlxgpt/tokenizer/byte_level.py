"""Vocabularies built from bytes by merging pairs: the form of both trained tokenizers.

It is lossless by construction, and transformers, mlx-lm and llama.cpp all apply it alike.
"""

from collections.abc import Sequence
from typing import Any

END_TOKEN = "<|endoftext|>"
ROLE_TOKENS = {role: f"<|{role}|>" for role in ("system", "user", "assistant", "tool")}
SPECIAL_TOKENS = [END_TOKEN, *ROLE_TOKENS.values()]

# The other thirteen byte values never occur in UTF-8, so they would be dead rows of the head.
UTF8_BYTES = [bytes([value]) for value in (*range(0xC0), *range(0xC2, 0xF5))]
SMALLEST_VOCABULARY = len(SPECIAL_TOKENS) + len(UTF8_BYTES)

# Merges never cross these words. llama.cpp knows the pattern by the name "qwen2".
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# tokenizer.json spells each byte as one visible character; invisible ones move past U+00FF.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_VISIBLE = {value: 0x100 + index for index, value in enumerate(_INVISIBLE)}
_FROM_VISIBLE = {visible: value for value, visible in _TO_VISIBLE.items()}

Merge = tuple[bytes, bytes]


def spell(piece: bytes) -> str:
    return piece.decode("latin-1").translate(_TO_VISIBLE)


def unspell(token: str) -> bytes:
    return token.translate(_FROM_VISIBLE).encode("latin-1", errors="replace")


def tokenizer_json(merges: Sequence[Merge]) -> dict[str, Any]:
    """Ids go to the special tokens, then the bytes, then each merge's result."""
    pieces = [*UTF8_BYTES, *(left + right for left, right in merges)]
    tokens = [*SPECIAL_TOKENS, *map(spell, pieces)]
    exact = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    words = {"pattern": {"Regex": WORD_PATTERN}, "behavior": "Isolated", "invert": False}
    to_bytes = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": token, **exact, "special": True}
            for index, token in enumerate(SPECIAL_TOKENS)
        ],
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "Split", **words}, {"type": "ByteLevel", **to_bytes}],
        },
        "post_processor": None,
        "decoder": {"type": "ByteLevel", **to_bytes},
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [[spell(left), spell(right)] for left, right in merges],
        },
    }
