import mlx.core as mx


def visible(queries: int, keys: int, documents: mx.array | None, window: int | None) -> mx.array:
    behind = mx.arange(keys - queries, keys)[:, None] - mx.arange(keys)
    mask = behind >= 0 if window is None else (behind >= 0) & (behind < window)
    if documents is None:
        return mask
    return mask & (documents[:, None, keys - queries :, None] == documents[:, None, None, :])


def masked_softmax(
    scores: mx.array,
    *,
    scale: float,
    documents: mx.array | None = None,
    window: int | None = None,
    dropout: float = 0.0,
) -> mx.array:
    mask = visible(scores.shape[2], scores.shape[3], documents, window)
    weights = mx.softmax(mx.where(mask, scores * scale, -mx.inf), axis=-1, precise=True)
    if dropout:
        weights = weights * mx.random.bernoulli(1 - dropout, weights.shape) / (1 - dropout)
    return weights
