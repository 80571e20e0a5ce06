from dataclasses import dataclass

import mlx.core as mx

Positions = int | mx.array


@dataclass(frozen=True)
class Rotation:
    frequencies: tuple[float, ...]
    adjacent: bool = False
    magnitude: float = 1.0
