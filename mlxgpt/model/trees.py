"""Nested groups of arrays, as flat tables."""

import mlx.core as mx
from mlx.utils import tree_flatten

Tensors = dict[str, mx.array]


def flattened(tree: object) -> Tensors:
    """Each leaf under its dotted path, as in `blocks.0.mlp.up.weight`."""
    return dict(tree_flatten(tree))
