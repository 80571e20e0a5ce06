"""RoPE on its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxgpt.metal.dispatch import run
from mlxgpt.metal.launch import launch, vector_size
from mlxgpt.metal.operation import Arrays, Inputs, Operation, noise, require
from mlxgpt.metal.rotation import (
    Places,
    Positions,
    Rotation,
    as_table,
    checked_places,
    sample_positions,
)

_SAMPLE_HEADS = 6


def rope(x: mx.array, rotation: Rotation, positions: Positions = 0) -> mx.array:
    """Rotates x (B, H, T, D)."""
    fits = x.ndim == 4 and 0 < rotation.dims <= x.shape[3]
    require(fits, "rope", f"x (batch, heads, tokens, {rotation.dims} or more)", x=x)
    places = checked_places(positions, x.shape[0], x.shape[2])
    return run(Rotate(x.dtype, x.shape[3], rotation), x, places)[0]


@dataclass(frozen=True)
class Rotate(Operation):
    """Takes x and its `Places`."""

    width: int
    rotation: Rotation

    @property
    def name(self) -> str:
        return "rope"

    def reference(self, *inputs: Any) -> Arrays:
        return (self.rotation.plain(*inputs),)

    def builtin(self, *inputs: Any) -> Arrays:
        return (self.rotation.builtin(*inputs),)

    def forward(self, *inputs: Any) -> Arrays:
        return self._turn(inputs[0], inputs[1], direction=1)

    def backward(self, inputs: Sequence[Any], cotangents: Arrays, outputs: Arrays) -> Inputs:
        return self._turn(cotangents[0], inputs[1], direction=-1)

    def sample(self, batch: int, length: int) -> Inputs:
        x = noise(0, (batch, _SAMPLE_HEADS, length, self.width), self.dtype)
        return x, sample_positions(batch)

    def _turn(self, x: mx.array, places: Places, direction: int) -> Arrays:
        vector = vector_size(self.dtype, self.width, self.rotation.dims // 2)
        sizes = {"N": vector, "WIDTH": self.width, "DIRECTION": direction}
        constants = {**self.rotation.constants(), **sizes}
        arrays = {
            "x": x,
            "positions": mx.contiguous(as_table(places)),
            "rates": self.rotation.rates,
        }
        outputs, threads = {"y": (x.shape, x.dtype)}, x.size // vector
        return (*launch("rope", self.dtype, constants, arrays, outputs, threads, any_layout=True),)
