"""Learning byte-pair merges with sentencepiece."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import pairwise

import sentencepiece

from mlxgpt.tokenizer.byte_level import Merge, spell, unspell

# byte_level.WORD_PATTERN as near as `re` can say it; a rare difference only wastes a merge.
_WORD = re.compile(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|(?:[^\r\n\w]|_)?[^\W\d_]+|\d"
    r"| ?(?:[^\s\w]|_)+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LONGEST_WORD = 96  # Scripts without spaces make words of any length; those are cut.
_LONGEST_PIECE = 32
_TRAINING_SYMBOLS = 2 * 10**6  # In distinct words. sentencepiece takes about 100 bytes for each.


def bpe_merges(sample: Iterable[str], limit: int) -> list[Merge]:
    """At most `limit` merges of bytes, in the order in which they apply."""
    words: Counter[str] = Counter()
    for text in sample:
        words.update(_WORD.findall(text))
    spelt = {spell(word.encode()): count for word, count in words.items()}
    return [(unspell(left), unspell(right)) for left, right in learn_merges(spelt, limit)]


def learn_merges(words: Mapping[str, int], limit: int) -> list[tuple[str, str]]:
    """From counts of words that are spelt in visible characters, one for each symbol."""
    commonest = _commonest(words)
    return _merges_for(_learn_pieces(commonest, limit))[:limit] if commonest and limit else []


def _commonest(words: Mapping[str, int]) -> Counter[str]:
    kept: Counter[str] = Counter()
    room = _TRAINING_SYMBOLS
    for word, count in Counter(words).most_common():
        for start in range(0, min(len(word), room) - 1, _LONGEST_WORD):
            kept[word[start : start + _LONGEST_WORD]] += count
        if (room := room - len(word)) <= 0:
            break
    return kept


def _learn_pieces(words: Counter[str], limit: int) -> list[str]:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"{word}\t{count}" for word, count in words.items()),
        input_format="tsv",
        model_writer=model,
        model_type="bpe",
        vocab_size=min(limit, _TRAINING_SYMBOLS) + len(set("".join(words))) + 1,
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
    return [learnt.id_to_piece(i) for i in range(1, learnt.get_piece_size())]


def _merges_for(pieces: list[str]) -> list[tuple[str, str]]:
    """sentencepiece keeps no pairs. A piece's pair is what the earlier merges make of it."""
    ranks: dict[tuple[str, str], int] = {}
    for piece in pieces:
        parts = list(piece)
        while known := [(ranks[two], at) for at, two in enumerate(pairwise(parts)) if two in ranks]:
            _, at = min(known)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        if len(parts) == 2:
            ranks[parts[0], parts[1]] = len(ranks)
    return list(ranks)
