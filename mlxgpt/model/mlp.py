"""A block's MLP: one for all tokens, or a mixture of experts. Gate and up share one matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn

from mlxgpt.architecture import Architecture, DenseSpec, ExpertsSpec
from mlxgpt.model.activations import activate, fused_unit
from mlxgpt.model.linear import ExpertBank, Linear, Router
from mlxgpt.model.lora_layers import before_rescaling
from mlxgpt.model.norm import Norm
from mlxgpt.model.quantize import gated_product
from mlxgpt.model.recompute import recomputed

# From this many choices on, they are sorted by expert, so that each expert is read only once.
_FEWEST_SORTED = 64


class MLP(nn.Module):
    def __init__(self, spec: DenseSpec, arch: Architecture) -> None:
        super().__init__()
        self.spec = spec
        self.up = Linear(arch.width, spec.width * (1 + spec.gated), bias=spec.bias)
        self.down = Linear(spec.width, arch.width, bias=spec.bias)

    def __call__(self, x: mx.array, stream: mx.array) -> mx.array:
        """`x` is the residual `stream` after the block's norm."""
        if not self.training and self.spec.gated and (unit := fused_unit(self.spec.activation)):
            return self.down(gated_product(self.up, x, unit))
        down, rescale = before_rescaling(self.down)

        def finish(up: mx.array) -> mx.array:
            return down(activate(up, self.spec.activation, self.spec.gated))

        is_lean = self.training and self.spec.recomputes_gate
        return rescale((recomputed(finish, self.down) if is_lean else finish)(self.up(x)))


class MixtureOfExperts(nn.Module):
    def __init__(self, spec: ExpertsSpec, arch: Architecture) -> None:
        super().__init__()
        self.spec = spec
        self.router = Router(arch.width, spec.count, bias=spec.bias)
        self.experts = Experts(spec, arch.width)
        if spec.choice_bias:
            self.choice_bias = mx.zeros((spec.count,))
        if spec.shared:
            self.shared = MLP(spec.shared, arch)
        if spec.shared_gate:
            self.shared_expert_gate = Router(arch.width, 1, bias=False)
        if spec.own_norms:
            norm = partial(Norm, "rms", arch.width, arch.norm_eps)
            self.router_norm, self.experts_norm = norm(), norm()
            self.experts_out_norm, self.shared_out_norm = norm(), norm()
            self.expert_scales = mx.ones((spec.count,))

    def __call__(self, x: mx.array, stream: mx.array) -> mx.array:
        if self.spec.own_norms:
            chosen, weights = self._route(self.router_norm(stream) * x.shape[1] ** -0.5)
            weights = weights * self.expert_scales[chosen]
            routed = self.experts(self.experts_norm(stream), chosen, weights)
            return self.experts_out_norm(routed) + self.shared_out_norm(self.shared(x, stream))
        routed = self.experts(x, *self._route(x))
        if not self.spec.shared:
            return routed
        gate = mx.sigmoid(self.shared_expert_gate(x)) if self.spec.shared_gate else 1
        return routed + gate * self.shared(x, stream)

    def _route(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """Each token's experts and their weights, both (tokens, active)."""
        spec, scores = self.spec, self.router(x)
        if spec.scoring == "sigmoid":
            scores = mx.sigmoid(scores)
        ranked = mx.stop_gradient(scores + self.choice_bias if spec.choice_bias else scores)
        chosen = mx.argpartition(ranked, -spec.active, axis=1)[:, -spec.active :]
        if spec.scoring == "softmax" and not spec.normalize:
            scores = mx.softmax(scores, axis=1, precise=True)
        weights = mx.take_along_axis(scores, chosen, axis=1)
        if spec.normalize and spec.scoring == "softmax":
            weights = mx.softmax(weights, axis=1, precise=True)
        elif spec.normalize:
            weights = weights / (weights.sum(axis=1, keepdims=True) + 1e-6)
        return chosen, weights if spec.weight_scale == 1 else weights * spec.weight_scale


class Experts(nn.Module):
    def __init__(self, spec: ExpertsSpec, width: int) -> None:
        super().__init__()
        self.spec = spec
        self.up = ExpertBank(spec.count, width, 2 * spec.width, spec.bias)
        self.down = ExpertBank(spec.count, spec.width, width, spec.bias)

    def __call__(self, x: mx.array, chosen: mx.array, weights: mx.array) -> mx.array:
        """The weighted sum of each token's experts' results."""
        if chosen.size >= _FEWEST_SORTED:
            return self._sorted(x, chosen, weights)
        hidden = activate(self.up(x[:, None, None], chosen), self.spec.activation, gated=True)
        return (weights[:, None] @ self.down(hidden, chosen).squeeze(2)).squeeze(1)

    def _sorted(self, x: mx.array, chosen: mx.array, weights: mx.array) -> mx.array:
        """Training keeps only the first product. The backward pass gathers and gates again."""
        spec, order = self.spec, mx.argsort(chosen.flatten())
        experts, places = chosen.flatten()[order], mx.argsort(order).reshape(chosen.shape)
        tokens = order // spec.active

        def begin(x: mx.array) -> mx.array:
            rows = cast(mx.array, _spread(x, tokens, places))
            return self.up(rows[:, None], experts, sorted_indices=True)

        def finish(up: mx.array, scales: mx.array | None = None) -> mx.array:
            hidden = activate(up, spec.activation, gated=True)
            hidden = hidden if scales is None else hidden * scales
            return self.down(hidden, experts, sorted_indices=True)

        lean: Callable[..., Any] = recomputed if self.training else lambda forward, _: forward
        up, scales = lean(begin, self.up)(x), weights.flatten()[order][:, None, None]
        if spec.bias:
            results = lean(finish, self.down)(up) * scales
        else:  # Weighing first gives the same sum, and its gradient needs no expert's result.
            results = lean(finish, self.down)(up, scales)
        return cast(mx.array, _collect(results.squeeze(1), tokens, places))


# `tokens` gives each sorted row's token, and `places` (tokens, active) each token's rows. The two
# functions are each other's gradient. MLX's own would scatter with atomic adds, in half precision
# and in an order that changes from run to run.


@mx.custom_function
def _spread(x: mx.array, tokens: mx.array, places: mx.array) -> mx.array:
    return x[tokens]


@mx.custom_function
def _collect(rows: mx.array, tokens: mx.array, places: mx.array) -> mx.array:
    return rows[places].sum(axis=1)


@_spread.vjp
def _spread_gradient(inputs: Any, cotangent: mx.array, _: mx.array) -> tuple[Any, ...]:
    return _collect(cotangent, *inputs[1:]), *map(mx.zeros_like, inputs[1:])


@_collect.vjp
def _collect_gradient(inputs: Any, cotangent: mx.array, _: mx.array) -> tuple[Any, ...]:
    return _spread(cotangent, *inputs[1:]), *map(mx.zeros_like, inputs[1:])
