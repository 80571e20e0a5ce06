import mlx.core as mx

from mlxgpt.metal.softmax import masked_softmax, visible


def attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    documents: mx.array | None = None,
    window: int | None = None,
    dropout: float = 0.0,
) -> mx.array:
    if dropout:
        scores = q @ mx.repeat(k, q.shape[1] // k.shape[1], axis=1).swapaxes(2, 3)
        weights = masked_softmax(
            scores, scale=scale, documents=documents, window=window, dropout=dropout
        )
        return weights @ mx.repeat(v, q.shape[1] // k.shape[1], axis=1)
    plain = documents is None and (window is None or window >= k.shape[2])
    mask = "causal" if plain else visible(q.shape[2], k.shape[2], documents, window)
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)


def attention_weights(
    q: mx.array,
    k: mx.array,
    *,
    scale: float,
    documents: mx.array | None = None,
    window: int | None = None,
) -> mx.array:
    scores = q @ mx.repeat(k, q.shape[1] // k.shape[1], axis=1).swapaxes(2, 3)
    return masked_softmax(scores, scale=scale, documents=documents, window=window)
