"""The keys and values of earlier tokens, kept so that each new token costs one short step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import mlx.core as mx

from mlxgpt.integers import power_of_two, round_up
from mlxgpt.metal import attention, cached_attention

Layers = list[tuple[mx.array, mx.array]]  # Keys and values, each (rows, kv_heads, capacity, dim).

SMALLEST_CAPACITY = 256


def capacity_for(tokens: int) -> int:
    """256, 512, 768, 1024, 1536, 2048, 3072…: few shapes, and at most a third left unused."""
    step = max(SMALLEST_CAPACITY, power_of_two(tokens) // 4)
    return round_up(max(tokens, 1), step)


@dataclass
class KVCache:
    """Preallocated rows, each filled from the left. What lies past a row's length is never read.

    MLX writes in place only while nothing else holds the same arrays, and otherwise copies, so
    caches may share arrays safely.
    """

    layers: Layers
    lengths: list[int]

    @classmethod
    def empty(cls, layers: int, kv_heads: int, head_dim: int, dtype: mx.Dtype) -> Self:
        nothing = mx.zeros((1, kv_heads, 0, head_dim), dtype)
        return cls([(nothing, nothing)] * layers, [0])

    @property
    def capacity(self) -> int:
        return self.layers[0][0].shape[2]

    @property
    def arrays(self) -> list[mx.array]:
        return [array for pair in self.layers for array in pair]

    def can_rewind_to(self, length: int) -> bool:
        return True

    def reserve(self, tokens: int) -> None:
        """Take the capacity that suits `tokens` in the longest row."""
        if (capacity := capacity_for(tokens)) != self.capacity:
            self.layers = [(_resized(k, capacity), _resized(v, capacity)) for k, v in self.layers]

    def select(self, rows: Sequence[int]) -> Self:
        """A cache of these rows, which may repeat."""
        lengths = [self.lengths[row] for row in rows]
        if list(rows) == list(range(len(self.lengths))):
            return type(self)(list(self.layers), lengths)
        index = mx.array(list(rows))
        return type(self)([(k[index], v[index]) for k, v in self.layers], lengths)

    def extend(self, other: Self) -> None:
        """Add another cache's rows below these."""
        self.lengths = self.lengths + other.lengths
        for cache in (self, other):
            cache.reserve(max(self.lengths) + 1)
        self.layers = [
            (mx.concatenate([k, more_k]), mx.concatenate([v, more_v]))
            for (k, v), (more_k, more_v) in zip(self.layers, other.layers, strict=True)
        ]


def _resized(array: mx.array, capacity: int) -> mx.array:
    if (missing := capacity - array.shape[2]) > 0:
        return mx.pad(array, [(0, 0), (0, 0), (0, missing), (0, 0)])
    return mx.contiguous(array[:, :, :capacity])


class AlignedStep:
    """One forward pass over rows of equal length. It reads only the filled part, with no mask."""

    def __init__(self, layers: Layers, length: int) -> None:
        self.layers = layers
        self._length = length

    def positions(self, length: int) -> int:
        return self._length

    def attend(
        self, layer: int, q: mx.array, k: mx.array, v: mx.array, *, scale: float, window: int | None
    ) -> mx.array:
        start, end = self._length, self._length + q.shape[2]
        # Assigning to a slice rebinds the Python object, which another cache may hold.
        keys, values = (mx.array(array) for array in self.layers[layer])
        keys[:, :, start:end], values[:, :, start:end] = k, v
        self.layers[layer] = keys, values
        seen = slice(max(0, start + 1 - window) if window else 0, end)
        hides_keys = window is not None and end - seen.start > window
        return attention(
            q,
            keys[:, :, seen],
            values[:, :, seen],
            scale=scale,
            window=window if hides_keys else None,
        )


class RaggedStep:
    """One forward pass over rows of any lengths. No shape depends on them, so it compiles once.

    Where nothing is compiled, `filled` spares reading past the end of the longest row.
    """

    def __init__(
        self, layers: Layers, lengths: mx.array, width: int, filled: int | None = None
    ) -> None:
        self.layers = layers
        self._lengths, self._filled = lengths, filled
        self._places = (lengths[:, None] + mx.arange(width))[:, None, :, None]  # (B, 1, T, 1)

    def positions(self, length: int) -> mx.array:
        return self._lengths

    def attend(
        self, layer: int, q: mx.array, k: mx.array, v: mx.array, *, scale: float, window: int | None
    ) -> mx.array:
        keys, values = self.layers[layer]
        # One dispatch each; mx.slice_update with a start held in an array takes two.
        keys = mx.put_along_axis(keys, self._places, k, axis=2)
        values = mx.put_along_axis(values, self._places, v, axis=2)
        self.layers[layer] = keys, values
        if self._filled:
            keys, values = keys[:, :, : self._filled], values[:, :, : self._filled]
        return cached_attention(q, keys, values, self._lengths, scale=scale, window=window)
