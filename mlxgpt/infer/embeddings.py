"""One vector per text, for search and clustering."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlxgpt.errors import InputError
from mlxgpt.infer import prompts
from mlxgpt.infer.padding import groups, padded
from mlxgpt.infer.results import Floats
from mlxgpt.model.network import Network
from mlxgpt.store.bundle import Bundle


def embed(bundle: Bundle, network: Network, texts: Sequence[str | Sequence[int]]) -> Floats:
    if isinstance(texts, str):
        raise InputError("Give a list of texts to embed.")
    context = network.architecture.context
    rows = [prompts.fitted(bundle, prompts.encode(bundle, text, raw=True)) for text in texts]
    vectors = np.zeros((len(rows), network.architecture.width), np.float32)
    for group in groups([len(row) for row in rows], context):
        ids = mx.array(padded([rows[index] for index in group], context, fill=-1))
        hidden = network(mx.maximum(ids, 0)).astype(mx.float32)
        vectors[group] = np.array(mx.where(ids[..., None] >= 0, hidden, 0).sum(axis=1))
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors
