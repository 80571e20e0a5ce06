import mlx.core as mx


def rms_norm(x: mx.array, gain: mx.array | None, eps: float) -> mx.array:
    return mx.fast.rms_norm(x, None if gain is None else gain.astype(x.dtype), eps)


def add_rms_norm(
    x: mx.array, residual: mx.array, gain: mx.array | None, eps: float
) -> tuple[mx.array, mx.array]:
    total = x + residual
    return total, rms_norm(total, gain, eps)
