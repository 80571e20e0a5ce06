"""The sizes into which the attention kernels cut their work. See kernels/tile.h."""

from functools import cache
from typing import Literal, NamedTuple

import mlx.core as mx

from mlxgpt.device.machine import backend
from mlxgpt.integers import ceil_div, power_of_two, round_up
from mlxgpt.metal.launch import SIMD_WIDTH, Constants

Kernel = Literal["attention", "attention_backward_q", "attention_backward_kv"]

_MOST_ROW_BYTES = 1024  # Two of the smallest tiles of wider rows exceed threadgroup memory.


class _Budget(NamedTuple):
    columns: int  # The widest slice that a SIMD group's registers hold.
    tile_entries: int  # Tokens in a tile, times a head's columns up to that width.


class _Limits(NamedTuple):
    threadgroup_bytes: int
    least_tile: int
    fragments: int  # Fragments of rows for each SIMD group.
    forward: _Budget
    backward: _Budget
    decoding: _Budget  # For a single fragment of rows.
    busy_threadgroups: int  # Enough to fill the largest chip.


# An Apple GPU's thread has 128 registers. In floats, a slice of 128 columns takes 64 of them in
# the forward pass, and one of 64 columns takes 48 and 64 in the two backward passes. The forward
# sizes are those of MLX's own kernel.
_METAL = _Limits(
    threadgroup_bytes=32 * 1024,
    least_tile=8,
    fragments=1,
    forward=_Budget(columns=128, tile_entries=2048),
    backward=_Budget(columns=64, tile_entries=1024),
    decoding=_Budget(columns=128, tile_entries=2048),
    busy_threadgroups=320,
)
# From timings on an H100.
_CUDA = _Limits(
    threadgroup_bytes=48 * 1024,
    least_tile=16,
    fragments=2,
    forward=_Budget(columns=256, tile_entries=8192),
    backward=_Budget(columns=128, tile_entries=4096),
    decoding=_Budget(columns=256, tile_entries=4096),
    busy_threadgroups=500,
)


def _limits() -> _Limits:
    return _CUDA if backend() == "cuda" else _METAL


def can_tile(dtype: mx.Dtype, width: int) -> bool:
    return width % 8 == 0 and 0 < width * dtype.size <= _MOST_ROW_BYTES


def parts_to_fill_gpu(threadgroups: int, most: int) -> int:
    """Into how many parts to split each threadgroup's walk, so that no core is left idle."""
    return max(1, min(_limits().busy_threadgroups // threadgroups, most))


class Tiling(NamedTuple):
    fragments: int  # Each SIMD group has 8 rows for each.
    slice: int
    slices: int
    tile: int
    threads: int

    @property
    def rows(self) -> int:
        """Those of a threadgroup."""
        return self.threads // SIMD_WIDTH // self.slices * 8 * self.fragments

    def constants(self) -> Constants:
        return {"M": self.fragments, "SLICE": self.slice, "SLICES": self.slices, "TILE": self.tile}

    def threadgroup_bytes(self, kernel: Kernel, dtype: mx.Dtype) -> int:
        tiles = 2 * self.tile * (self.slice * self.slices + 8) * dtype.size
        scratch = self.threads * self.fragments * self.tile if self.slices > 1 else 16
        return tiles + scratch * (1 if kernel == "attention" else 2)


def tiling_of(kernel: Kernel, dtype: mx.Dtype, width: int, rows: int | None = None) -> Tiling:
    """`rows` is given when decoding, where there may be too few for every SIMD group."""
    return _tiling(_limits(), kernel, dtype, width, rows)


@cache
def _tiling(
    limits: _Limits, kernel: Kernel, dtype: mx.Dtype, width: int, rows: int | None
) -> Tiling:
    budget = limits.forward if kernel == "attention" else limits.backward
    budget, fragments = (limits.decoding, 1) if rows and rows <= 8 else (budget, limits.fragments)
    slices = power_of_two(ceil_div(width, budget.columns))
    threads = 128 if slices == 1 else 256
    if rows and (with_rows := power_of_two(ceil_div(rows, 8 * fragments))) * slices <= 4:
        # The SIMD groups that would have no rows take slices of the columns instead.
        slices, threads = min(4 // with_rows, power_of_two(ceil_div(width, 16))), 128
    columns = round_up(ceil_div(width, slices), 16)
    tile = min(
        budget.tile_entries // min(power_of_two(width), budget.columns), 4 * limits.least_tile
    )
    tiling = Tiling(fragments, columns, slices, tile, threads)
    while tiling.threadgroup_bytes(kernel, dtype) > limits.threadgroup_bytes:
        if tiling.tile > limits.least_tile:
            tiling = tiling._replace(tile=tiling.tile // 2)
        else:
            tiling = tiling._replace(threads=tiling.threads // 2)
    return tiling
