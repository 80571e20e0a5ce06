"""Rotary positions: which columns turn, how fast, and to which position."""

from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx

from mlxgpt.metal.launch import Constants
from mlxgpt.metal.operation import require

# An offset for all rows, a 0-d or (B,) array of offsets, or a (B, T) array of positions.
Positions = int | mx.array


@dataclass(frozen=True)
class Rotation:
    """Pair j of a head's first `dims` columns turns by `position * frequencies[j]`."""

    frequencies: tuple[float, ...]
    adjacent: bool = False  # Pairs are (2j, 2j + 1), not (j, j + dims / 2).
    magnitude: float = 1.0  # Multiplies the columns that turn.

    @property
    def dims(self) -> int:
        return 2 * len(self.frequencies)

    @cached_property
    def rates(self) -> mx.array:
        """Each column's frequency, negated for the first of a pair. See kernels/rotation.h."""
        if self.adjacent:
            return mx.array([sign * f for f in self.frequencies for sign in (-1.0, 1.0)])
        return mx.array([sign * f for sign in (-1.0, 1.0) for f in self.frequencies])

    @cached_property
    def _periods(self) -> mx.array:
        return mx.array([1 / f if f else mx.inf for f in self.frequencies])

    def constants(self) -> Constants:
        pairs = len(self.frequencies)
        return {"PAIRS": pairs, "ADJACENT": self.adjacent, "MAGNITUDE": float(self.magnitude)}

    def plain(self, x: mx.array, table: mx.array) -> mx.array:
        """Rotates x (B, H, T, D) to the positions of a `position_table`."""
        places = table + mx.arange(x.shape[2]) if table.shape[1] == 1 else table
        angles = places[:, None, :, None] * mx.array(self.frequencies, mx.float32)
        cos, sin = mx.cos(angles) * self.magnitude, mx.sin(angles) * self.magnitude
        axis, pairs = (-1, (-1, 2)) if self.adjacent else (-2, (2, -1))
        halves = mx.split(mx.unflatten(x[..., : self.dims], -1, pairs), 2, axis)
        first, second = (half.squeeze(axis) for half in halves)
        turned = mx.stack([first * cos - second * sin, second * cos + first * sin], axis)
        return mx.concatenate([turned.flatten(-2).astype(x.dtype), x[..., self.dims :]], axis=-1)

    def builtin(self, x: mx.array, table: mx.array) -> mx.array:
        if table.shape[1] > 1 or self.magnitude != 1:  # Neither has a fused form in MLX.
            return self.plain(x, table)
        return mx.fast.rope(
            x,
            self.dims,
            traditional=self.adjacent,
            base=None,
            scale=1.0,
            offset=table.reshape(-1 if table.size > 1 else ()),
            freqs=self._periods,
        )


def position_table(positions: Positions, batch: int, length: int) -> mx.array:
    """Int32: (1 or B, 1) for offsets, or (1 or B, T) for each token's own position."""
    if not isinstance(positions, mx.array):
        return mx.array([[positions]], mx.int32)
    table = positions.reshape(-1, 1) if positions.ndim < 2 else positions
    fits = table.shape[0] in (1, batch) and (positions.ndim < 2 or table.shape[1:] == (length,))
    needs = f"integer positions of shape (), ({batch},) or ({batch}, {length})"
    require(fits and mx.issubdtype(table.dtype, mx.integer), "RoPE", needs, positions=positions)
    return table.astype(mx.int32)


def sample_positions(batch: int) -> mx.array:
    return (5 + 11 * mx.arange(batch))[:, None]
