"""The attention mixer. Q, K and V share one matrix."""

from functools import cache as memoized
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn

from mlxgpt import metal
from mlxgpt.architecture import Architecture, AttentionSpec, Rope
from mlxgpt.model.cache import KeyValueCache, LayerCache
from mlxgpt.model.linear import Linear
from mlxgpt.model.network import Pass
from mlxgpt.model.norm import Norm
from mlxgpt.model.quantized_cache import rounded


class Attention(nn.Module):
    def __init__(self, spec: AttentionSpec, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.spec, self.layer, self.eps = spec, layer, arch.norm_eps
        self.scale = spec.scale or spec.head_dim**-0.5
        self.rotation = _rotation(spec.rope) if spec.rope else None
        others = arch.attention_layers().values() if arch.layer_specs else ()
        self.shares_keys = any(other.kv_from == layer for other in others)
        self.qkv = Linear(arch.width, sum(spec.qkv_parts.values()), bias=spec.qkv_bias)
        self.out = Linear(spec.heads * spec.head_dim, arch.width, bias=spec.out_bias)
        if spec.qk_norm == "rms":
            self.q_norm = Norm("rms", spec.head_dim, arch.norm_eps)
            if spec.kv_from is None:
                self.k_norm = Norm("rms", spec.head_dim, arch.norm_eps)
        if spec.sinks:
            self.sinks = mx.zeros((spec.heads,))

    def new_cache(self, dtype: mx.Dtype) -> LayerCache:
        spec = self.spec
        if spec.kv_from is not None:
            return LayerCache()
        return KeyValueCache(spec.kv_heads, spec.head_dim, spec.window, dtype)

    def __call__(self, x: mx.array, shared: Pass) -> mx.array:
        spec, step = self.spec, shared.cache
        projected, gate = self._without_gate(mx.unflatten(self.qkv(x), 0, shared.shape))
        if spec.kv_from is None:
            source, (q, k, v) = self.layer, self._split(projected, shared.positions)
            if shared.kv_bits and not spec.window:
                k, v = rounded(k, v, shared.kv_bits)
        else:
            source, q = spec.kv_from, self._queries(projected, shared.positions)
            k, v = shared.keys[source]
        if self.shares_keys:
            shared.keys[source] = k, v
        if step is None:
            mixed = self._attend(q, k, v, shared)
        else:
            cache = cast(KeyValueCache, step.layers[source])
            if spec.kv_from is None:
                cache.store(k, v, step)
            mixed = cache.attend(q, step, self.scale, self.get("sinks"))
        mixed = mixed.transpose(0, 2, 1, 3)
        if gate is not None:
            mixed = mixed * mx.sigmoid(gate)
        return self.out(mixed.reshape(len(x), spec.heads * spec.head_dim))

    def _without_gate(self, projected: mx.array) -> tuple[mx.array, mx.array | None]:
        """The queries, keys and values, and the output gate as (B, T, H, D or 1)."""
        heads, width = self.spec.heads, self.spec.head_dim
        if self.spec.output_gate is None:
            return projected, None
        if self.spec.output_gate == "heads":
            qkv, gate = mx.split(projected, [projected.shape[2] - heads], axis=2)
            return qkv, gate[..., None]
        gated, kv = mx.split(mx.unflatten(projected, 2, (-1, width)), [2 * heads], axis=2)
        q, gate = mx.split(mx.unflatten(gated, 2, (heads, 2)), 2, axis=3)
        return mx.concatenate([q.squeeze(3), kv], axis=2).flatten(2), gate.squeeze(3)

    def _split(
        self, qkv: mx.array, positions: metal.Positions
    ) -> tuple[mx.array, mx.array, mx.array]:
        """Each as (B, H, T, D), normed and rotated."""
        spec, has_gains = self.spec, "q_norm" in self
        if spec.k_is_v:
            qkv = mx.concatenate([qkv, qkv[..., spec.heads * spec.head_dim :]], axis=2)
        q, k, v = metal.split_qkv(
            qkv,
            spec.heads,
            spec.kv_heads,
            rotation=self.rotation,
            positions=positions,
            norm_eps=self.eps if spec.qk_norm else None,
            q_gain=self.q_norm.weight if has_gains else None,
            k_gain=self.k_norm.weight if has_gains else None,
        )
        if spec.v_norm:  # By token, which is how it lies in memory.
            v = metal.rms_norm(v.swapaxes(1, 2), None, self.eps).swapaxes(1, 2)
        return q, k, v

    def _queries(self, projected: mx.array, positions: metal.Positions) -> mx.array:
        q = mx.unflatten(projected, 2, (self.spec.heads, self.spec.head_dim))
        if self.spec.qk_norm:
            q = metal.rms_norm(q, self.q_norm.weight if "q_norm" in self else None, self.eps)
        q = q.swapaxes(1, 2)
        return metal.rope(q, self.rotation, positions) if self.rotation else q

    def _attend(self, q: mx.array, k: mx.array, v: mx.array, shared: Pass) -> mx.array:
        options: dict[str, Any] = {
            "scale": self.scale,
            "documents": shared.documents,
            "tree": shared.tree,
            "window": self.spec.window,
            "sinks": self.get("sinks"),
        }
        if shared.trace and shared.trace.with_attention:
            shared.trace.attention[self.layer] = metal.attention_weights(q, k, **options)
        return metal.attention(q, k, v, dropout=shared.mode.attention_dropout, **options)


@memoized
def _rotation(rope: Rope) -> metal.Rotation:
    return metal.Rotation(rope.frequencies(), rope.adjacent, rope.magnitude)
