import mlx.core as mx

from mlxgpt.metal.norm import rms_norm
from mlxgpt.metal.rotation import Positions, Rotation


def rope(x: mx.array, rotation: Rotation, positions: Positions = 0) -> mx.array:
    if isinstance(positions, mx.array) and positions.ndim == 2:
        b, h, t, d = x.shape
        tokens = x.swapaxes(1, 2).reshape(b * t, h, 1, d)
        return rope(tokens, rotation, positions.flatten()).reshape(b, t, h, d).swapaxes(1, 2)
    dims = 2 * len(rotation.frequencies)
    if rotation.magnitude != 1:
        x = mx.concatenate([x[..., :dims] * rotation.magnitude, x[..., dims:]], axis=-1)
    periods = mx.array([1 / f for f in rotation.frequencies])
    return mx.fast.rope(
        x,
        dims,
        traditional=rotation.adjacent,
        base=None,
        scale=1.0,
        offset=positions,
        freqs=periods,
    )


def split_qkv(
    qkv: mx.array,
    heads: int,
    kv_heads: int,
    *,
    rotation: Rotation | None,
    positions: Positions = 0,
    norm_eps: float | None = None,
    q_gain: mx.array | None = None,
    k_gain: mx.array | None = None,
) -> tuple[mx.array, mx.array, mx.array]:
    all_heads = qkv.reshape(*qkv.shape[:2], heads + 2 * kv_heads, -1).swapaxes(1, 2)
    q, k, v = mx.split(all_heads, [heads, heads + kv_heads], axis=1)
    if norm_eps is not None:
        q, k = rms_norm(q, q_gain, norm_eps), rms_norm(k, k_gain, norm_eps)
    if rotation:
        q, k = rope(q, rotation, positions), rope(k, rotation, positions)
    return q, k, v
