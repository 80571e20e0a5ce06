"""Matrices quantized into a few bits an entry.

We quantize into MLX's affine form. Checkpoints may also bring its floating-point modes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map, tree_unflatten

from mlxgpt import metal
from mlxgpt.errors import InputError
from mlxgpt.model.linear import (
    Joined,
    Linear,
    Router,
    dequantized_dtype,
    expanded_product,
    full_matrix,
    is_better_expanded,
    is_quantized,
    kind_of,
    plain_layer,
)

QUANTIZED_TENSORS = ("weight", "scales", "biases", "global_scale")
_GROUP_SIZES = (64, 32, 128)  # In order of preference.
_STORED_BITS = (2, 3, 4, 5, 6, 8)
_FLOAT_MODES = {(32, 4): "mxfp4", (32, 8): "mxfp8", (16, 4): "nvfp4"}  # By group size and bits.
MODES = ("affine", *_FLOAT_MODES.values())


class Quantization(NamedTuple):
    group_size: int
    bits: int
    mode: str = "affine"


class _Linear(nn.QuantizedLinear):
    def __call__(self, x: mx.array) -> mx.array:
        y = _product(self, x)
        return y + self.bias if "bias" in self else y


class _Embedding(nn.QuantizedEmbedding):
    def __call__(self, ids: mx.array) -> mx.array:
        rows: mx.array = super().__call__(ids)
        return rows.astype(dequantized_dtype(self) or rows.dtype)

    def as_linear(self, x: mx.array) -> mx.array:
        return _product(self, x)


def _product(layer: nn.Module, x: mx.array) -> mx.array:
    if is_better_expanded(layer, x):
        return expanded_product(layer, x, lambda x, matrix: x @ matrix.T)
    if layer.mode == "affine":
        return metal.quantized_product(x, (layer.weight, layer.scales, layer.biases), layer.bits)
    form = layer.group_size, layer.bits, layer.mode
    return mx.quantized_matmul(x, layer.weight, layer.scales, None, True, *form)


def gated_product(layer: nn.Module, x: mx.array, unit: metal.SigmoidUnit) -> mx.array:
    """`gate(layer(x), unit)`. A bare quantized layer may give it in one dispatch."""
    is_bare = isinstance(layer, _Linear) and layer.mode == "affine" and "bias" not in layer
    if not is_bare or is_better_expanded(layer, x):
        return metal.gate(layer(x), unit)
    return metal.quantized_product(x, (layer.weight, layer.scales, layer.biases), layer.bits, unit)


def quantization_of(tensors: Mapping[str, mx.array], shape: tuple[int, ...]) -> Quantization | None:
    """How a matrix of `shape` was quantized into `tensors`; None if they hold no such thing."""
    if "scales" not in tensors or tensors["weight"].dtype != mx.uint32:
        return None
    weight, scales, (*rows, columns) = tensors["weight"], tensors["scales"], shape
    size = next((n for n in (*_GROUP_SIZES, 16) if scales.shape == (*rows, columns / n)), 0)
    bits = next((n for n in _STORED_BITS if weight.shape == (*rows, columns * n / 32)), 0)
    mode = _FLOAT_MODES.get((size, bits)) if scales.dtype == mx.uint8 else "affine"
    others = {kind: tensors[kind].shape for kind in QUANTIZED_TENSORS[2:] if kind in tensors}
    if mode == "affine":
        fits = bits and size in _GROUP_SIZES and others == {"biases": scales.shape}
    else:  # Only NVFP4 experts may have a global scale, one each.
        fits = not others or (mode, others) == ("nvfp4", {"global_scale": shape[:-2] or None})
    return Quantization(size, bits, mode) if mode and fits else None


def quantized_layer(layer: nn.Module, quantization: Quantization) -> nn.Module:
    quantized: nn.Module
    if isinstance(layer, nn.Embedding):
        quantized = _Embedding.from_embedding(layer, *quantization)
    elif isinstance(layer, nn.Linear):
        quantized = _Linear.from_linear(layer, *quantization)
        if isinstance(layer, Linear):
            quantized.plain_class = type(layer)  # What merging or dequantizing turns it back into.
    else:  # A stack of matrices.
        quantized = layer.to_quantized(*quantization)
    if quantization.mode != "affine":
        quantized.dtype_name = "bfloat16"  # Until `Network.set_dtype` changes it.
    return quantized


def group_size_for(columns: int) -> int | None:
    return next((size for size in _GROUP_SIZES if columns % size == 0), None)


def stored_bits(network: nn.Module) -> int | None:
    """The fewest bits that any matrix has, or None if none is quantized."""
    return min((layer.bits for layer in network.modules() if "scales" in layer), default=None)


def quantize(network: nn.Module, bits: int) -> None:
    """Quantizes every matrix whose rows divide into groups. Quantized ones stay as they are."""
    if bits not in (4, 8):
        raise InputError(f"Weights can be quantized to 4 or 8 bits, not {bits}.")

    def convert(layer: nn.Module) -> nn.Module:
        if "scales" in layer or isinstance(layer, Router) or not hasattr(layer, "to_quantized"):
            return layer
        if not (size := group_size_for(layer.weight.shape[-1])):
            return layer
        return quantized_layer(layer, Quantization(size, bits))

    _replace_layers(network, convert)
    if stored_bits(network) is None:
        raise InputError("This model cannot be quantized: its widths are not multiples of 32.")


def dequantize(network: nn.Module, layers: Sequence[nn.Module] | None = None) -> None:
    """Makes quantized layers plain ones that hold the same values.

    By default, all those in the affine form. A model in a floating-point mode may have been trained
    in it, as gpt-oss was, so such layers are expanded only if they are among `layers`.
    """
    chosen = {id(layer) for layer in layers or ()}

    def expand(layer: nn.Module) -> nn.Module:
        if not kind_of(layer) or not is_quantized(layer):
            return layer
        is_affine = all(piece.mode == "affine" for piece in layer.modules() if "scales" in piece)
        is_wanted = is_affine if layers is None else id(layer) in chosen
        return plain_layer(layer, full_matrix(layer)) if is_wanted else layer

    if joined := [(path, it) for path, it in network.named_modules() if isinstance(it, Joined)]:
        network.update_modules(tree_unflatten([(path, expand(layer)) for path, layer in joined]))
    _replace_layers(network, expand)


def _replace_layers(network: nn.Module, replace: Callable[[nn.Module], nn.Module]) -> None:
    network.update_modules(tree_map(replace, network.leaf_modules(), is_leaf=nn.Module.is_module))
