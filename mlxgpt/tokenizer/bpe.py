"""Learning byte-pair merges with sentencepiece."""

import io
import re
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

import sentencepiece

from mlxgpt.tokenizer.byte_level import UTF8_BYTES, Merge, spell, unspell

# byte_level.WORD_PATTERN as near as `re` can say it; a rare difference only wastes a merge.
_WORD = re.compile(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|(?:[^\r\n\w]|_)?[^\W\d_]+|\d"
    r"| ?(?:[^\s\w]|_)+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LONGEST_WORD = 96  # Bytes. Scripts without spaces make words of any length; those are cut.
_LONGEST_PIECE = 32
_TRAINING_BYTES = (
    2 * 10**6
)  # Of distinct words; sentencepiece needs about 100 times as much memory.


def bpe_merges(sample: Iterable[str], limit: int) -> list[Merge]:
    """At most `limit` merges, in the order in which they apply."""
    words = _count_words(sample)
    if not words or not limit:
        return []
    return _merges_for(_learn_pieces(words, limit))[:limit]


def _count_words(sample: Iterable[str]) -> Counter[bytes]:
    """The commonest words, so that each is handled once however often it occurs."""
    found: Counter[str] = Counter()
    for text in sample:
        found.update(_WORD.findall(text))
    words: Counter[bytes] = Counter()
    room = _TRAINING_BYTES
    for word, count in found.most_common():
        content = word.encode()[:room]
        for start in range(0, len(content) - 1, _LONGEST_WORD):
            words[content[start : start + _LONGEST_WORD]] += count
        room -= len(content)
        if not room:
            break
    return words


def _learn_pieces(words: Counter[bytes], limit: int) -> list[bytes]:
    """Each byte is spelt as one visible character, so sentencepiece has nothing to normalize."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"{spell(word)}\t{count}" for word, count in words.items()),
        input_format="tsv",
        model_writer=model,
        model_type="bpe",
        vocab_size=min(limit, _TRAINING_BYTES) + len(UTF8_BYTES) + 1,
        hard_vocab_limit=False,
        character_coverage=1.0,
        max_sentencepiece_length=_LONGEST_PIECE,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        split_by_unicode_script=False,
        split_by_number=False,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    learnt = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = [unspell(learnt.id_to_piece(i)) for i in range(1, learnt.get_piece_size())]
    return [piece for piece in pieces if len(piece) > 1]


def _merges_for(pieces: list[bytes]) -> list[Merge]:
    """sentencepiece keeps no pairs. A piece's pair is what the earlier merges make of its bytes."""
    ranks: dict[Merge, int] = {}
    for piece in pieces:
        parts = [bytes([value]) for value in piece]
        while known := [
            (ranks[pair], at) for at, pair in enumerate(pairwise(parts)) if pair in ranks
        ]:
            _, at = min(known)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        if len(parts) == 2:
            ranks[parts[0], parts[1]] = len(ranks)
    return list(ranks)
