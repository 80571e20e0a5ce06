"""A few rows times a quantized matrix, as in decoding, and a gated MLP's activation of that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxgpt.device.machine import backend
from mlxgpt.integers import ceil_div, power_of_two
from mlxgpt.metal.dispatch import run
from mlxgpt.metal.launch import GROUP, SIMD_WIDTH, launch
from mlxgpt.metal.operation import Arrays, Case, Operation, is_forward_only, noise
from mlxgpt.metal.ops.gate import SILU, SigmoidUnit, gate

_ROW_COUNTS = (1, 2, 4, 8)  # Those of decoding steps. Each is compiled apart.
_PIECE = 16  # The entries that a lane takes in one turn.
_MOST_LANES = 256
_COLUMNS = 4  # The outputs that a team of lanes takes.
_TRIAL_ENTRIES = 2**24


def quantized_product(
    x: mx.array, matrix: Sequence[mx.array], bits: int, unit: SigmoidUnit | None = None
) -> mx.array:
    """`x` times the transpose of what `mx.quantize` made of a matrix, in affine mode.

    With `unit`, it gives the `gate` of that.
    """
    words, scales, _ = matrix
    width = words.shape[1] * 32 // bits
    rows, group_size = x.size // width, width // scales.shape[1]
    operation = QuantizedProduct(x.dtype, width, bits, group_size, rows, unit)
    fits = rows in _ROW_COUNTS and bits in (4, 8) and x.shape[-1] == width
    if fits and scales.dtype == x.dtype and is_forward_only():
        return run(operation, x, *matrix)[0]
    return operation.builtin(x, *matrix)[0]


@dataclass(frozen=True)
class QuantizedProduct(Operation):
    """Takes x, and the matrix's words, scales and biases."""

    width: int
    bits: int
    group_size: int
    rows: int
    unit: SigmoidUnit | None = None

    follows_doctor = False

    @property
    def name(self) -> str:
        return "quantized_product"

    @property
    def has_gradient(self) -> bool:
        return False

    def trial(self, *inputs: Any) -> Case | None:
        """On CUDA, MLX's product is far from the memory's speed, so ours always runs."""
        return None if backend() == "cuda" else self.case()

    def case(self) -> Case:
        outputs = _TRIAL_ENTRIES // self.width // 16 * 8
        detail = f"{self.width:,} x {2 * outputs:,} of {self.bits} bits"
        detail += ", gated" * bool(self.unit) + f", {self.rows} streams" * (self.rows > 1)
        return Case(self, 1, outputs, "small", detail=detail)

    def reference(self, *inputs: Any) -> Arrays:
        x, words, scales, biases = inputs
        y = x @ mx.dequantize(words, scales, biases, self.group_size, self.bits).T
        if not self.unit:
            return (y,)
        gates, values = mx.split(y, 2, axis=-1)
        return (self.unit(gates) * values,)

    def builtin(self, *inputs: Any) -> Arrays:
        x, words, scales, biases = inputs
        y = mx.quantized_matmul(x, words, scales, biases, True, self.group_size, self.bits)
        return (gate(y, self.unit) if self.unit else y,)

    def forward(self, *inputs: Any) -> Arrays:
        arrays = dict(zip(("x", "words", "scales", "biases"), inputs, strict=True))
        outputs, unit = len(arrays["words"]), self.unit or SILU
        # A lane holds all its weights in registers, beside each row's sums. CUDA gives it more.
        turns = 3 if self.rows == 1 else 5 if backend() == "cuda" else 2
        lanes = power_of_two(ceil_div(self.width, _PIECE * turns))
        lanes = min(max(lanes, SIMD_WIDTH), _MOST_LANES)
        constants = {
            "WIDTH": self.width,
            "BITS": self.bits,
            "SHARING": self.group_size,
            "ROWS": self.rows,
            "COLUMNS": _COLUMNS,
            "LANES": lanes,
            "GATED": bool(self.unit),
            "LINEAR": unit.linear,
            "CUBIC": unit.cubic,
        }
        shape = (*arrays["x"].shape[:-1], outputs // 2 if self.unit else outputs)
        wanted, threads = {"y": (shape, self.dtype)}, ceil_div(outputs, _COLUMNS) * lanes
        group = max(lanes, GROUP)
        return (*launch(self.name, self.dtype, constants, arrays, wanted, threads, group=group),)

    def sample(self, batch: int, length: int) -> Arrays:
        """The matrix has twice `length` outputs. They repeat, so a large one is quickly made."""
        few = noise(1, (2 * self.check_length, self.width), self.dtype) * self.width**-0.5
        outputs = mx.arange(2 * length) % len(few)
        matrix = (part[outputs] for part in mx.quantize(few, self.group_size, self.bits))
        return noise(0, (self.rows, self.width), self.dtype), *matrix


def timing_cases(batch: int) -> list[Case]:
    """A 4B model's gated product, for one stream and for eight."""
    return [QuantizedProduct(mx.bfloat16, 2560, 4, 64, rows, SILU).case() for rows in (1, 8)]
