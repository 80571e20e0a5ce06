"""Attention on MLX's own ops, and what is known of when they are fused."""

import mlx.core as mx

from mlxgpt.machine import backend
from mlxgpt.metal.mask import Mask

SHORT_QUERIES = 8  # Up to here Metal uses its kernel for decoding, which has no gradient.
_METAL_FUSED_WIDTHS = (64, 72, 80, 96, 128, 192, 256)


def is_fused(dtype: mx.Dtype, width: int) -> bool:
    """Whether this GPU has a fused forward and backward pass for plain causal attention."""
    if backend() == "metal":
        return width in _METAL_FUSED_WIDTHS
    return dtype != mx.float32 and width % 8 == 0 and width <= 128


def scores_of(q: mx.array, k: mx.array) -> mx.array:
    """(B, H, queries, keys). Heads that share keys pose as more queries, so no key is copied."""
    return (_grouped(q, k) @ k.swapaxes(2, 3)).reshape(*q.shape[:3], k.shape[2])


def mix(weights: mx.array, v: mx.array) -> mx.array:
    return (_grouped(weights, v) @ v).reshape(*weights.shape[:3], v.shape[3])


def plain_attention(
    q: mx.array, k: mx.array, v: mx.array, scale: float, mask: Mask, documents: mx.array | None
) -> mx.array:
    scores = mx.where(
        mask.seen(q.shape[2], k.shape[2], documents), scores_of(q * scale, k), -mx.inf
    )
    return mix(mx.softmax(scores, axis=-1, precise=True), v)


def mlx_attention(
    q: mx.array, k: mx.array, v: mx.array, scale: float, mask: Mask, documents: mx.array | None
) -> mx.array:
    if k.shape[2] <= SHORT_QUERIES and backend() == "metal":  # It may be a step of training.
        return plain_attention(q, k, v, scale, mask, documents)
    if mask.only_causal:
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask="causal")
    seen = mask.seen(q.shape[2], k.shape[2], documents)
    if backend() == "cuda":  # It would convert booleans only after repeating them for each head.
        seen = mx.where(seen, mx.array(0, q.dtype), mx.array(-mx.inf, q.dtype))
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=seen)


def _grouped(x: mx.array, shared: mx.array) -> mx.array:
    batch, heads, rows, width = x.shape
    return x.reshape(batch, shared.shape[1], heads // shared.shape[1] * rows, width)
