"""The MLP's nonlinearities.

The usual gates have a kernel. The rest are plain ops, which a compiled step fuses. MLX's own are
compiled one by one, which on a CPU calls the C++ compiler at first use.
"""

import math
from collections.abc import Callable
from typing import cast

import mlx.core as mx

from mlxgpt import metal
from mlxgpt.architecture import Activation, ClampedGate


@mx.custom_function
def _relu2(x: mx.array) -> mx.array:
    return mx.square(mx.maximum(x, 0))


@_relu2.vjp
def _relu2_gradient(x: mx.array, cotangent: mx.array, _: mx.array) -> mx.array:
    return 2 * mx.maximum(x, 0) * cotangent  # The derived gradient would also build a mask.


_ACTIVATIONS: dict[Activation, Callable[[mx.array], mx.array]] = {
    "silu": metal.SILU,
    "gelu": lambda x: x * (1 + mx.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": metal.GELU_TANH,
    "relu2": lambda x: cast(mx.array, _relu2(x)),
}


def fused_unit(activation: Activation | ClampedGate) -> metal.SigmoidUnit | None:
    """The activation as the gate kernels take it, if they do."""
    function = None if isinstance(activation, ClampedGate) else _ACTIVATIONS[activation]
    return function if isinstance(function, metal.SigmoidUnit) else None


def activate(x: mx.array, activation: Activation | ClampedGate, gated: bool) -> mx.array:
    """If `gated`, the first half of the last axis is activated and multiplies the second."""
    if isinstance(activation, ClampedGate):
        gate, value = mx.split(x, 2, axis=-1)
        limit, unit = activation.limit, metal.SigmoidUnit(activation.slope, 0.0)
        return unit(mx.minimum(gate, limit)) * (mx.clip(value, -limit, limit) + 1)
    function = _ACTIVATIONS[activation]
    if not gated:
        return function(x)
    if isinstance(function, metal.SigmoidUnit):
        return metal.gate(x, function)
    gate, value = mx.split(x, 2, axis=-1)
    return function(gate) * value
