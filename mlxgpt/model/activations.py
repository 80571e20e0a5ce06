"""The MLP's nonlinearities.

These are plain ops, which a compiled step fuses into one kernel. MLX's own are compiled one by
one, which on a CPU calls the C++ compiler at first use.
"""

import math
from collections.abc import Callable
from typing import cast

import mlx.core as mx

from mlxgpt import cpu_math, machine
from mlxgpt.architecture import Activation


@mx.custom_function
def _relu2(x: mx.array) -> mx.array:
    return mx.square(mx.maximum(x, 0))


@_relu2.vjp
def _relu2_gradient(x: mx.array, cotangent: mx.array, _: mx.array) -> mx.array:
    return 2 * mx.maximum(x, 0) * cotangent  # The derived gradient would also build a mask.


def _sigmoid(x: mx.array) -> mx.array:
    on_cpu = x.dtype == mx.float32 and machine.backend() == "cpu"
    return cast(mx.array, cpu_math.sigmoid(x)) if on_cpu else mx.sigmoid(x)


def _gelu_tanh(x: mx.array) -> mx.array:
    # 0.5 (1 + tanh(u)) is sigmoid(2u), which cannot overflow.
    return x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


_ACTIVATIONS: dict[Activation, Callable[[mx.array], mx.array]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (1 + mx.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": _gelu_tanh,
    "relu2": lambda x: cast(mx.array, _relu2(x)),
}


def activate(x: mx.array, activation: Activation, gated: bool) -> mx.array:
    """If `gated`, the first half of the last axis is activated and multiplies the second."""
    if not gated:
        return _ACTIVATIONS[activation](x)
    gate, value = mx.split(x, 2, axis=-1)
    return _ACTIVATIONS[activation](gate) * value
