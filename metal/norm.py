"""RMSNorm, alone or fused with the residual add before it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxgpt.metal.dispatch import run
from mlxgpt.metal.launch import GROUP, Constants, Team, ceil_div, launch, vector_size
from mlxgpt.metal.operation import Arrays, Inputs, Operation, noise, require

_MOST_ROWS_PER_TEAM = 8  # In the backward pass. More leaves fewer partial sums, and fewer threads.
_THREADS_TO_FILL_A_GPU = 2**15


def rms_norm(x: mx.array, gain: mx.array | None, eps: float) -> mx.array:
    """`x / sqrt(mean(x**2) + eps) * gain` over the last axis, in x's dtype."""
    return run(_variant("rms_norm", x, gain, eps), x, None, gain)[0]


def add_rms_norm(
    x: mx.array, residual: mx.array, gain: mx.array | None, eps: float
) -> tuple[mx.array, mx.array]:
    """`x + residual`, and the RMSNorm of that sum."""
    require(x.shape == residual.shape, "add_rms_norm", "equal shapes", x=x, residual=residual)
    if x.dtype != residual.dtype:
        dtype = mx.result_type(x, residual)
        x, residual = x.astype(dtype), residual.astype(dtype)
    normed, total = run(_variant("add_rms_norm", x, gain, eps), x, residual, gain)
    return total, normed


def plain_norm(x: mx.array, gain: mx.array | None, eps: float) -> mx.array:
    wide = x.astype(mx.float32)
    normed = wide * mx.rsqrt(mx.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (normed if gain is None else normed * gain).astype(x.dtype)


def builtin_norm(x: mx.array, gain: mx.array | None, eps: float) -> mx.array:
    return mx.fast.rms_norm(x, None if gain is None else gain.astype(x.dtype), eps)


def rows_per_team(rows: int, lanes: int) -> int:
    return max(1, min(_MOST_ROWS_PER_TEAM, rows * lanes // _THREADS_TO_FILL_A_GPU))


def _variant(name: str, x: mx.array, gain: mx.array | None, eps: float) -> "RmsNorm":
    fits = x.ndim > 0 and (gain is None or gain.shape == x.shape[-1:])
    require(fits, name, "x (..., width) and gain (width,)", x=x, gain=gain)
    gain_dtype = None if gain is None else gain.dtype
    return RmsNorm(x.dtype, x.shape[-1], eps, gain_dtype, adds=name == "add_rms_norm")


@dataclass(frozen=True)
class RmsNorm(Operation):
    """Takes x, residual and gain. Gives the normed rows and, if it adds, the sum."""

    width: int
    eps: float
    gain_dtype: mx.Dtype | None
    adds: bool

    @property
    def name(self) -> str:
        return "add_rms_norm" if self.adds else "rms_norm"

    @property
    def result_count(self) -> int:
        return 1 + self.adds

    def reference(self, *inputs: Any) -> Arrays:
        x, residual, gain = inputs
        total = x + residual if self.adds else x
        return (plain_norm(total, gain, self.eps), total)[: self.result_count]

    def builtin(self, *inputs: Any) -> Arrays:
        x, residual, gain = inputs
        total = x + residual if self.adds else x
        return (builtin_norm(total, gain, self.eps), total)[: self.result_count]

    def forward(self, *inputs: Any) -> Arrays:
        x, residual, gain = inputs
        like_x = (x.shape, x.dtype)
        arrays = {"x": x, "residual": residual, "gain": gain}
        outputs = {"y": like_x, "total": like_x if self.adds else None}
        threads = x.size // self.width * self._team.lanes
        return (*launch("rms_norm", self.dtype, self._constants, arrays, outputs, threads),)

    def backward(self, inputs: Sequence[Any], cotangents: Arrays, outputs: Arrays) -> Inputs:
        x, _, gain = inputs
        rows, lanes = x.size // self.width, self._team.lanes
        threads = ceil_div(ceil_div(rows, rows_per_team(rows, lanes)) * lanes, GROUP) * GROUP
        arrays = {
            "x": outputs[1] if self.adds else x,
            "gain": gain,
            "dy": cotangents[0],
            "dtotal": cotangents[1] if self.adds else None,
        }
        partial_sums = None if gain is None else ((threads // lanes, self.width), mx.float32)
        wanted = {"dx": (x.shape, x.dtype), "dgain": partial_sums}
        dx, *sums = launch(
            "rms_norm_backward", self.dtype, self._constants, arrays, wanted, threads
        )
        dgain = sums[0].sum(axis=0).astype(gain.dtype) if sums else None
        return dx, dx if self.adds else None, dgain

    def sample(self, batch: int, length: int) -> Inputs:
        shape = (batch, length, self.width)
        residual = noise(1, shape, self.dtype) if self.adds else None
        gain = noise(2, shape[-1:], self.gain_dtype) if self.gain_dtype else None
        return noise(0, shape, self.dtype), residual, gain

    @property
    def _team(self) -> Team:
        return Team.for_row(self.width, vector_size(self.dtype, self.width), GROUP)

    @property
    def _constants(self) -> Constants:
        return {**self._team.constants(), "WIDTH": self.width, "EPS": float(self.eps)}
