"""The trained weights, stacked by shape.

A LoRA run trains hundreds of small matrices. Stacked, they are cast, measured and updated in a
few dispatches, and Muon orthogonalizes a whole stack in one batch.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Literal, cast

import mlx.core as mx
import mlx.nn as nn

from mlxgpt.model.trees import Tensors, flattened

Role = Literal["matrix", "embedding", "head", "vector"]

MOST_STACKED_ENTRIES = 2**25  # Keeps the optimizer's temporaries, and Metal's buffers, modest.


@dataclass(frozen=True)
class Stack:
    role: Role
    shape: tuple[int, ...]
    names: tuple[str, ...]

    @property
    def size(self) -> int:
        return len(self.names) * prod(self.shape)


def trained_weights(network: nn.Module) -> Tensors:
    return flattened(network.trainable_parameters())


def plan_stacks(weights: Mapping[str, mx.array]) -> list[Stack]:
    alike: dict[tuple[Role, tuple[int, ...]], list[str]] = defaultdict(list)
    for name in sorted(weights):
        alike[_role(name, weights[name]), weights[name].shape].append(name)
    stacks = []
    for (role, shape), names in alike.items():
        most = max(MOST_STACKED_ENTRIES // prod(shape), 1)
        stacks += [
            Stack(role, shape, tuple(names[i : i + most])) for i in range(0, len(names), most)
        ]
    return stacks


def stacked(stack: Stack, tensors: Mapping[str, mx.array], prefix: str = "") -> mx.array:
    return mx.stack([tensors[prefix + name].astype(mx.float32) for name in stack.names])


def unstacked(stack: Stack, array: mx.array) -> Tensors:
    """Views, not copies."""
    parts = _split(array.flatten(0, 1), len(stack.names)) if stack.shape else list(array)
    return dict(zip(stack.names, parts, strict=True))


def _split(array: mx.array, count: int) -> list[mx.array]:
    """Equal parts, whose gradient is one concatenation.

    MLX splits into more than ten parts by slicing, and a slice's gradient is as large as the whole.
    """
    if count == 1:
        return [array]
    split = mx.custom_function(lambda whole: mx.split(whole, count))
    split.vjp(lambda _, gradients, __: mx.concatenate(gradients))
    return cast(list[mx.array], split(array))


def _role(name: str, weight: mx.array) -> Role:
    if weight.ndim != 2:
        return "vector"
    if "embed" in name:
        return "embedding"
    return "head" if name.startswith("output.") or "lm_head" in name else "matrix"
