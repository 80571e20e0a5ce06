"""Batches cut from one long array of token ids."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlxgpt.data.batch import UNSCORED, Batch

Ids = NDArray[Any]


class Windows:
    """Each epoch cuts the text at a new offset and visits every window once, in a new order."""

    def __init__(self, train: Ids, held_out: Ids, rows: int, length: int, seed: int) -> None:
        self._train, self._held_out, self._seed = train, held_out, seed
        self.largest_shape = rows, length
        self._count = max((len(train) - length) // length, 1)
        self.steps_per_epoch = self._count / rows

    def train(self, step: int) -> Batch:
        rows, length = self.largest_shape
        starts = [self._start(draw) for draw in range(step * rows, (step + 1) * rows)]
        ids = np.asarray(self._train)[np.add.outer(starts, np.arange(length + 1))].astype(np.int32)
        return Batch(ids[:, :-1], ids[:, 1:])

    def validation(self) -> Iterator[Batch]:
        rows, length = self.largest_shape
        size = rows * length
        for start in range(0, len(self._held_out) - 1, size):
            ids = self._held_out[start : start + size + 1]
            # Padded to the one shape, so that the last batch needs no compilation of its own.
            inputs, targets = np.zeros(size, np.int32), np.full(size, UNSCORED, np.int32)
            inputs[: len(ids) - 1], targets[: len(ids) - 1] = ids[:-1], ids[1:]
            yield Batch(inputs.reshape(rows, length), targets.reshape(rows, length))

    def _start(self, draw: int) -> int:
        epoch, index = divmod(draw, self._count)
        length = self.largest_shape[1]
        slack = len(self._train) - self._count * length
        offset, first, stride = _epoch_order(self._seed, epoch, self._count, slack)
        return offset + (first + index * stride) % self._count * length


@lru_cache(maxsize=4)
def _epoch_order(seed: int, epoch: int, count: int, slack: int) -> tuple[int, int, int]:
    """A stride coprime to `count` visits every window with no table in memory.

    Near the golden section it also spreads each batch evenly over the text.
    """
    random = np.random.default_rng((seed, epoch))
    stride = int(count * (0.618034 + random.uniform(0, 0.0002)))
    while math.gcd(stride, count) != 1:
        stride += 1
    return int(random.integers(slack)), int(random.integers(count)), stride
