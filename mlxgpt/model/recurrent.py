"""Mixers that carry a state of fixed size from token to token, in place of keys and values."""

from typing import cast

import mlx.core as mx
import mlx.nn as nn

from mlxgpt import metal
from mlxgpt.architecture import Architecture, GatedDeltaSpec, ShortConvSpec
from mlxgpt.metal import Lineage
from mlxgpt.model.cache import Arrays, LayerCache, RecurrentState
from mlxgpt.model.linear import Linear
from mlxgpt.model.network import Pass, TrainingMode
from mlxgpt.model.norm import Norm
from mlxgpt.model.recompute import recomputed


class Recurrent(nn.Module):
    """Projects the tokens, mixes them, and projects the result."""

    def __init__(self, layer: int, project: Linear, out: Linear) -> None:
        super().__init__()
        self.layer, self.project, self.out = layer, project, out

    def first_state(self, rows: int, dtype: mx.Dtype) -> Arrays:
        raise NotImplementedError

    def mix(self, projected: mx.array, state: Arrays) -> tuple[mx.array, Arrays]:
        """The result for `projected` (B, T, …), and the state after its last token."""
        raise NotImplementedError

    def mix_examples(self, projected: mx.array, lineage: Lineage, mode: TrainingMode) -> mx.array:
        """The result for rows of whole examples, which need no state."""
        raise NotImplementedError

    def new_cache(self, dtype: mx.Dtype) -> LayerCache:
        return RecurrentState(self.first_state(1, dtype), self.mix)

    def __call__(self, x: mx.array, shared: Pass) -> mx.array:
        projected = mx.unflatten(self.project(x), 0, shared.shape)
        if (step := shared.cache) is None:
            mixed = self.mix_examples(projected, cast(Lineage, shared.lineage), shared.mode)
        else:
            step.recurrent_inputs[self.layer] = projected
            mixed = cast(RecurrentState, step.layers[self.layer]).advance(projected)
        return self.out(mixed.reshape(len(x), -1))


class CausalConv(nn.Module):
    """The weights by which each channel sums its own last few values."""

    def __init__(self, channels: int, taps: int, bias: bool) -> None:
        super().__init__()
        self.weight = mx.zeros((channels, taps, 1))
        if bias:
            self.bias = mx.zeros((channels,))

    def first_tail(self, rows: int, dtype: mx.Dtype) -> mx.array:
        channels, taps, _ = self.weight.shape
        return mx.zeros((rows, taps - 1, channels), dtype)


class ShortConv(Recurrent):
    def __init__(self, spec: ShortConvSpec, arch: Architecture, layer: int) -> None:
        width = arch.width
        super().__init__(
            layer, Linear(width, 3 * width, spec.bias), Linear(width, width, spec.bias)
        )
        self.conv = CausalConv(width, spec.taps, spec.bias)

    def first_state(self, rows: int, dtype: mx.Dtype) -> Arrays:
        return (self.conv.first_tail(rows, dtype),)

    def mix(self, projected: mx.array, state: Arrays) -> tuple[mx.array, Arrays]:
        return metal.short_conv(projected, self.conv.weight, self.conv.get("bias"), state)

    def mix_examples(self, projected: mx.array, lineage: Lineage, mode: TrainingMode) -> mx.array:
        return metal.short_conv(projected, self.conv.weight, self.conv.get("bias"), lineage)[0]


class GatedDeltaNet(Recurrent):
    def __init__(self, spec: GatedDeltaSpec, arch: Architecture, layer: int) -> None:
        project = Linear(arch.width, sum(spec.projected.values()), bias=False)
        super().__init__(layer, project, Linear(spec.projected["in_z"], arch.width, bias=False))
        self.spec = spec
        self.conv = CausalConv(spec.projected["in_qkv"], spec.taps, bias=False)
        self.A_log = mx.zeros((spec.value_heads,))
        self.dt_bias = mx.zeros((spec.value_heads,))
        self.norm = Norm("rms", spec.value_dim, arch.norm_eps)

    def first_state(self, rows: int, dtype: mx.Dtype) -> Arrays:
        spec = self.spec
        memory = mx.zeros((rows, spec.value_heads, spec.value_dim, spec.key_dim), mx.float32)
        return self.conv.first_tail(rows, dtype), memory

    def mix(self, projected: mx.array, state: Arrays) -> tuple[mx.array, Arrays]:
        return metal.gated_delta(projected, self._weights(), state, self.spec, self.norm.eps)

    def mix_examples(self, projected: mx.array, lineage: Lineage, mode: TrainingMode) -> mx.array:
        def mixed(x: mx.array, *weights: mx.array) -> mx.array:
            named = metal.DeltaWeights(*weights)
            return metal.gated_delta(x, named, lineage, self.spec, self.norm.eps)[0]

        # What lies between the two products is larger than both, and cheap to make again.
        forward = mixed if self.layer < mode.recomputed_blocks else recomputed(mixed)
        return forward(projected, *self._weights())

    def _weights(self) -> metal.DeltaWeights:
        return metal.DeltaWeights(self.conv.weight, self.A_log, self.dt_bias, self.norm.weight)
