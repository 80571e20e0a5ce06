"""The matrix in a linear layer or an embedding, whether it is plain or packed."""

import mlx.core as mx
import mlx.nn as nn

LINEAR = (nn.Linear, nn.QuantizedLinear)
EMBEDDING = (nn.Embedding, nn.QuantizedEmbedding)


def matrix_shape(layer: nn.Module) -> tuple[int, int]:
    rows, columns = layer.weight.shape
    return rows, columns * 32 // layer.bits if "scales" in layer else columns


def full_matrix(layer: nn.Module) -> mx.array:
    weight: mx.array = layer.weight
    if "scales" not in layer:
        return weight
    return mx.dequantize(
        weight, layer.scales, layer.get("biases"), layer.group_size, layer.bits, layer.mode
    )


def plain_layer(like: nn.Module, weight: mx.array) -> nn.Module:
    """An unpacked layer with this matrix, and the kind and bias of `like`."""
    rows, columns = weight.shape
    is_table = isinstance(like, EMBEDDING)
    layer = nn.Embedding(rows, columns) if is_table else nn.Linear(columns, rows, bias=False)
    layer.weight = weight
    if "bias" in like:
        layer.bias = like.bias
    return layer
