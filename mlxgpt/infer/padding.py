"""Batches of similar lengths, padded on the right, where no real token can see the padding."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mlxgpt.integers import power_of_two, round_up

BATCH_TOKENS = 4096


def groups(lengths: Sequence[int], longest: int) -> Iterator[list[int]]:
    """Indices of rows that pad to one width, and together stay within BATCH_TOKENS."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    for width, members in groupby(order, key=lambda index: _width(lengths[index], longest)):
        alike, size = list(members), max(1, BATCH_TOKENS // width)
        for start in range(0, len(alike), size):
            yield alike[start : start + size]


def padded(rows: Sequence[ArrayLike], longest: int, fill: int) -> NDArray[np.int32]:
    lengths = [np.size(row) for row in rows]
    table = np.full((len(rows), _width(max(lengths), longest)), fill, np.int32)
    for line, row, length in zip(table, rows, lengths, strict=True):
        line[:length] = row
    return table


def _width(length: int, longest: int) -> int:
    """Four widths per doubling: few shapes, and little padding."""
    step = max(8, power_of_two(length) // 8)
    return min(round_up(length, step), longest)
