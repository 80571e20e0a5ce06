"""Keys and values in 4 or 8 bits, with all of a token's in one row, so that one write stores it."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxgpt.metal.dispatch import run
from mlxgpt.metal.launch import Constants, launch
from mlxgpt.metal.operation import Arrays, Case, Operation, require


def quantize_kv(k: mx.array, v: mx.array, bits: int) -> mx.array:
    """Rounds (B, H, T, D) keys and values as `mx.quantize` does, into (B, H, T, words)."""
    fits = k.ndim == 4 and k.shape == v.shape and k.dtype == v.dtype
    require(fits, "quantize_kv", "keys and values alike, with four axes", k=k, v=v)
    operation = QuantizeKv(k.dtype, k.shape[3], bits)
    # By token, as `split_qkv` stores them: nothing is copied.
    return run(operation, k.swapaxes(1, 2), v.swapaxes(1, 2))[0].swapaxes(1, 2)


@dataclass(frozen=True)
class QuantizeKv(Operation):
    """Takes keys and values. See kernels/quantize_kv.metal for the layout."""

    width: int
    bits: int

    def __post_init__(self) -> None:
        if self.bits not in (4, 8) or self.width % 32:
            found = f"{self.bits} bits and a width of {self.width}"
            raise ValueError(f"A cache needs 4 or 8 bits and a multiple of 32; got {found}")

    @property
    def name(self) -> str:
        return "quantize_kv"

    @property
    def has_gradient(self) -> bool:
        return False

    @property
    def group_size(self) -> int:
        return 64 if self.bits == 8 and self.width % 64 == 0 else 32

    @property
    def row_words(self) -> int:
        return self.width * self.bits // 16 + self.width // self.group_size * self.dtype.size

    def constants(self) -> Constants:
        sizes = {"WIDTH": self.width, "SHARING": self.group_size, "ROW_WORDS": self.row_words}
        return {"BITS": self.bits, **sizes}

    def reference(self, *inputs: Any) -> Arrays:
        both = mx.concatenate(list(inputs), axis=3).astype(self.dtype)
        steps, *pairs = mx.quantize(both, self.group_size, self.bits)
        return (mx.concatenate([steps, mx.stack(pairs, axis=4).flatten(3).view(mx.uint32)], 3),)

    def forward(self, *inputs: Any) -> Arrays:
        k, v = inputs
        wanted = {"stored": ((*k.shape[:3], self.row_words), mx.uint32)}
        arrays, threads = {"k": k, "v": v}, 2 * k.size // 8
        return (*launch(self.name, self.dtype, self.constants(), arrays, wanted, threads),)

    def decoded(self, results: Arrays) -> Arrays:
        """The keys and the values that were stored."""
        words = self.width * self.bits // 32
        *steps, pairs = mx.split(results[0], [words, 2 * words], axis=3)
        numbers = mx.unflatten(pairs.view(self.dtype), 3, (2, -1, 2))
        return tuple(
            mx.dequantize(
                own, numbers[..., side, :, 0], numbers[..., side, :, 1], self.group_size, self.bits
            )
            for side, own in enumerate(steps)
        )

    def sample(self, batch: int, length: int) -> Arrays:
        """Each entry lies on a step, since one between two could rightly round to either."""
        half, shape = 2 ** (self.bits - 1), (2, batch, length, 8, self.width)
        steps = mx.random.randint(-half, half, shape, key=mx.random.key(0))
        place = mx.arange(self.width) % self.group_size
        steps = mx.where(place == 5, -half, mx.where(place == 20, half - 1, steps))
        return (steps[0] / half).astype(self.dtype), (steps[1] / -half / 2).astype(self.dtype)


def timing_cases(batch: int) -> list[Case]:
    return [Case(QuantizeKv(mx.bfloat16, 128, 8), 1, 1, "small")]
