"""How the TeachableLLM library's BPE cuts text into pieces, and a piece into tokens."""

import heapq
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache

_OTHER_WHITESPACE = "\t\n\v\f\r\u2028\u2029\ufeff"
_REMEMBERED_PIECES = 2**17


def split_pieces(text: str) -> list[str]:
    """A run of one mark is a piece. So is a word, with one space before it and any spare after."""
    # `re` has no Unicode categories, so the class lists the marks that this text holds.
    unusual = () if text.isascii() else filter(_is_mark, set(text))
    marks = re.escape("".join(sorted(_ASCII_MARKS.union(unusual))))
    pattern = re.compile(rf"(([{marks}])\2*+|[^{marks}](?:[^{marks} ]++| (?= ))*+)")
    return [piece for piece, _ in pattern.findall(text)]


def _is_mark(char: str) -> bool:
    category = unicodedata.category(char)
    return char != " " and (category[0] in "PS" or category == "Zs" or char in _OTHER_WHITESPACE)


_ASCII_MARKS = frozenset(filter(_is_mark, map(chr, range(128))))


class Merger:
    """Applies each merge once, in order, from left to right, visiting only those that apply."""

    def __init__(self, merges: Sequence[tuple[str, str]]) -> None:
        self._merges = merges
        self._ranks: dict[tuple[str, str], list[int]] = {}
        for rank, pair in enumerate(merges):
            self._ranks.setdefault(pair, []).append(rank)
        self.apply = lru_cache(_REMEMBERED_PIECES)(self._apply)

    def _apply(self, piece: str) -> list[str]:
        # A token stays at the place of its first character, and those it swallows become empty.
        tokens = [*piece, ""]
        before = list(range(-1, len(piece)))
        waiting: list[tuple[int, int]] = []

        def consider(place: int, passed: int) -> None:
            pair = tokens[place], tokens[place + len(tokens[place])]
            ranks = self._ranks.get(pair, ()) if all(pair) else ()
            if (turn := bisect_right(ranks, passed)) < len(ranks):
                heapq.heappush(waiting, (ranks[turn], place))

        for place in range(len(piece) - 1):
            consider(place, -1)
        while waiting:
            rank, place = heapq.heappop(waiting)
            right = place + len(tokens[place])
            if (tokens[place], tokens[right]) == self._merges[rank]:
                tokens[place], tokens[right] = tokens[place] + tokens[right], ""
                before[place + len(tokens[place])] = place
                consider(place, rank)
                if place:
                    consider(before[place], rank)
        return [token for token in tokens if token]
