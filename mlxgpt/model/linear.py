"""The layers that hold a matrix, or a stack of them, whether plain or quantized.

Ours differ from MLX's in their gradients. MLX derives that of `x @ weight.T` as a transposed view,
which the optimizer then has to gather entry by entry.
"""

import copy
import math
from collections.abc import Callable
from typing import Literal, cast

import mlx.core as mx
import mlx.nn as nn

from mlxgpt.device import machine

# Metal's quantized products keep up with its plain ones. Elsewhere they are several times slower.
_FEWEST_ROWS_TO_EXPAND = {"cpu": 5, "cuda": 192}
_FEWEST_ROWS_PER_EXPERT = 8  # A whole bank is expanded, however few rows each expert gets.
# On CUDA, a large vocabulary's head would take gigabytes to save a few hundredths of a step.
_MOST_OUTPUTS_EXPANDED = {"cpu": math.inf, "cuda": 2**16, "metal": 0}
_LARGEST_NVFP4 = 6 * 448  # A global scale is the value that this stands for.


class Linear(nn.Linear):
    def __call__(self, x: mx.array) -> mx.array:
        if not self.training:
            return super().__call__(x)
        return _project(x, self.weight, self.get("bias"))


class Embedding(nn.Embedding):
    def __call__(self, ids: mx.array) -> mx.array:
        return rows_of(self.weight, ids) if self.training else super().__call__(ids)

    def as_linear(self, x: mx.array) -> mx.array:
        return _project(x, self.weight, None) if self.training else super().as_linear(x)


class Router(Linear):
    """Scores experts. It is tiny, and rounding it would send tokens to others: never quantized."""


class ExpertBank(nn.Module):
    """A matrix for each expert. It is called as mlx-lm's are, so that one adapter fits both."""

    def __init__(self, count: int, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.weight = mx.zeros((count, outputs, inputs))
        if bias:
            self.bias = mx.zeros((count, outputs))

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        """Each row of `x` (…, 1, inputs) goes through the expert that `indices` names for it."""
        y = self._product(x, indices, sorted_indices)
        if "bias" not in self:
            return y
        biases = rows_of(self.bias, indices) if self.training else self.bias[indices]
        return y + biases[..., None, :]

    def _product(self, x: mx.array, indices: mx.array, is_sorted: bool) -> mx.array:
        return gathered_product(x, self.weight, indices, is_sorted)

    def to_quantized(self, group_size: int, bits: int, mode: str = "affine") -> nn.Module:
        return QuantizedExpertBank(self, group_size, bits, mode)


class QuantizedExpertBank(ExpertBank):
    def __init__(self, plain: nn.Module, group_size: int, bits: int, mode: str) -> None:
        nn.Module.__init__(self)
        self.group_size, self.bits, self.mode = group_size, bits, mode
        stored = mx.quantize(plain.weight, group_size, bits, mode)
        for name, array in zip(("weight", "scales", "biases"), stored, strict=False):
            self[name] = array
        if "bias" in plain:
            self.bias = plain.bias
        self.freeze()

    def _product(self, x: mx.array, indices: mx.array, is_sorted: bool) -> mx.array:
        if is_sorted and is_better_expanded(self, x):
            return expanded_product(
                self, x, lambda x, bank: gathered_product(x, bank, indices, True)
            )
        if "global_scale" not in self:
            return self._unscaled(x, indices, is_sorted)
        # MLX takes this scale only on a GPU. Without it, the products would overflow float16.
        wide = x.astype(mx.float32) if x.dtype == mx.float16 else x
        scales = self.global_scale[indices][..., None, None] / _LARGEST_NVFP4
        return mx.multiply(self._unscaled(wide, indices, is_sorted), scales).astype(x.dtype)

    def _unscaled(self, x: mx.array, indices: mx.array, is_sorted: bool) -> mx.array:
        return mx.gather_qmm(
            x,
            self.weight,
            self.scales,
            self.get("biases"),
            rhs_indices=indices,
            group_size=self.group_size,
            bits=self.bits,
            mode=self.mode,
            sorted_indices=is_sorted,
        )


class Joined(nn.Module):
    """A fused matrix whose pieces are stored with different quantizations, and so stay apart."""

    def __init__(self, pieces: list[nn.Module], bias: mx.array | None) -> None:
        nn.Module.__init__(self)
        self.pieces = pieces
        if bias is not None:
            self.bias = bias
        self.freeze()

    def _extra_repr(self) -> str:
        return ""  # A plain layer's would read the weight that this one lacks.


class JoinedLinear(Joined, Linear):
    plain_class = Linear

    def __call__(self, x: mx.array) -> mx.array:
        y = mx.concatenate([piece(x) for piece in self.pieces], axis=-1)
        return y + self.bias if "bias" in self else y


class JoinedExpertBank(Joined, ExpertBank):
    def _product(self, x: mx.array, indices: mx.array, is_sorted: bool) -> mx.array:
        return mx.concatenate([piece(x, indices, is_sorted) for piece in self.pieces], axis=-1)


def may_expand(layer: nn.Module) -> bool:
    """Whether this layer's products ever dequantize its matrix."""
    most = _MOST_OUTPUTS_EXPANDED[machine.backend()]
    return "scales" in layer and layer.weight.shape[-2] <= most


def is_better_expanded(layer: nn.Module, x: mx.array) -> bool:
    """Whether `x` has so many rows that dequantizing the matrix for it is quicker."""
    if not may_expand(layer):
        return False
    experts = len(layer.weight) if layer.weight.ndim == 3 else 0
    fewest = max(_FEWEST_ROWS_TO_EXPAND[machine.backend()], _FEWEST_ROWS_PER_EXPERT * experts)
    return x.size >= fewest * x.shape[-1]


def expanded_product(
    layer: nn.Module, x: mx.array, product: Callable[[mx.array, mx.array], mx.array]
) -> mx.array:
    """`product(x, matrix)` for a quantized layer. The full matrix exists only for that moment, and
    is made again for the gradient."""

    def matrix_after(earlier: mx.array) -> mx.array:
        held = copy.copy(layer)
        # Or MLX would expand many layers ahead of their use.
        held.weight = mx.depends(layer.weight, mx.stop_gradient(earlier))
        return full_matrix(held)

    if not layer.training:
        return product(x, matrix_after(x))
    forward = mx.custom_function(lambda x: product(x, matrix_after(x)))

    @forward.vjp
    def _(x: mx.array, dy: mx.array, _: mx.array) -> mx.array:
        matrix = matrix_after(dy)
        return mx.vjp(lambda x: product(x, matrix), [x], [dy])[1][0]

    return cast(mx.array, forward(x))


def gathered_product(x: mx.array, bank: mx.array, indices: mx.array, is_sorted: bool) -> mx.array:
    """Each row of `x` times the transpose of the matrix that `indices` names for it."""
    if x.dtype != mx.float32 and machine.backend() == "cpu":  # MLX has only float32 there.
        return gathered_product(x.astype(mx.float32), bank, indices, is_sorted).astype(x.dtype)
    return mx.gather_mm(x, bank.swapaxes(1, 2), rhs_indices=indices, sorted_indices=is_sorted)


def split_evenly(array: mx.array, count: int, axis: int = 0) -> list[mx.array]:
    """Equal parts, whose gradient is one concatenation.

    MLX splits into more than ten parts by slicing, and a slice's gradient is as large as the whole.
    """
    if count == 1:
        return [array]
    split = mx.custom_function(lambda whole: mx.split(whole, count, axis))
    split.vjp(lambda _, gradients, __: mx.concatenate(gradients, axis))
    return cast(list[mx.array], split(array))


def rows_of(table: mx.array, ids: mx.array) -> mx.array:
    """`table[ids]`, with a gradient that is added up in float32."""
    return cast(mx.array, _rows(table, ids))


@mx.custom_function
def _rows(table: mx.array, ids: mx.array) -> mx.array:
    return table[ids]


@_rows.vjp
def _rows_gradient(
    inputs: tuple[mx.array, mx.array], dy: mx.array, _: mx.array
) -> tuple[mx.array, mx.array]:
    # A common token takes thousands of additions, which half precision would round one by one.
    table, ids = inputs
    sums = mx.zeros(table.shape, mx.float32).at[ids].add(dy.astype(mx.float32))
    return sums.astype(table.dtype), mx.zeros_like(ids)


def _project(x: mx.array, weight: mx.array, bias: mx.array | None) -> mx.array:
    rows = cast(mx.array, _product(x.flatten(0, -2) if x.ndim > 1 else x[None], weight, bias))
    return rows.reshape(*x.shape[:-1], rows.shape[1])


@mx.custom_function
def _product(x: mx.array, weight: mx.array, bias: mx.array | None) -> mx.array:
    return x @ weight.T if bias is None else mx.addmm(bias, x, weight.T)


@_product.vjp
def _gradients(
    inputs: tuple[mx.array, mx.array, mx.array | None], dy: mx.array, _: mx.array
) -> tuple[mx.array | None, ...]:
    x, weight, bias = inputs
    by_bias = None if bias is None else dy.sum(axis=0).astype(bias.dtype)
    return (dy @ weight).astype(x.dtype), (dy.T @ x).astype(weight.dtype), by_bias


# A bank of "experts" and latent attention's "heads" are stacks: (count, rows, columns).
Kind = Literal["linear", "embedding", "experts", "heads"]

EMBEDDING = (nn.Embedding, nn.QuantizedEmbedding)

# By the name of the plain class, since mlx-lm, which has some of them, may not be installed.
_KINDS: dict[str, Kind] = {
    "Linear": "linear",
    "Embedding": "embedding",
    "ExpertBank": "experts",
    "SwitchLinear": "experts",
    "MultiLinear": "heads",
}
_HOMES = (__name__, "mlx.nn.", "mlx_lm.models.switch_layers", "mlx_lm.models.mla")


def kind_of(layer: nn.Module) -> Kind | None:
    for base in type(layer).__mro__:
        kind = _KINDS.get(base.__name__.removeprefix("Quantized"))
        if kind and base.__module__.startswith(_HOMES):
            return kind
    return None


def is_quantized(layer: nn.Module) -> bool:
    return "scales" in layer or isinstance(layer, Joined)


def matrix_shape(layer: nn.Module) -> tuple[int, ...]:
    """Its rows and columns, after the number of matrices if it is a stack."""
    if isinstance(layer, Joined):
        shapes = [matrix_shape(piece) for piece in layer.pieces]
        return *shapes[0][:-2], sum(shape[-2] for shape in shapes), shapes[0][-1]
    *leading, columns = layer.weight.shape
    return *leading, columns * 32 // layer.bits if "scales" in layer else columns


def dequantized_dtype(layer: nn.Module) -> mx.Dtype | None:
    """For scales that are bytes, which imply none. It is kept by name: dtypes cannot be copied."""
    return getattr(mx, layer.dtype_name) if hasattr(layer, "dtype_name") else None


def full_matrix(layer: nn.Module) -> mx.array:
    if isinstance(layer, Joined):
        return mx.concatenate([full_matrix(piece) for piece in layer.pieces], axis=-2)
    weight: mx.array = layer.weight
    if "scales" not in layer:
        return weight
    form = layer.group_size, layer.bits, layer.mode
    dtype = dequantized_dtype(layer)
    if "global_scale" not in layer:
        return mx.dequantize(weight, layer.scales, layer.get("biases"), *form, dtype=dtype)
    experts = zip(weight, layer.scales, layer.global_scale, strict=True)  # Each has its own.
    return mx.stack([mx.dequantize(w, s, None, *form, g, dtype) for w, s, g in experts])


def plain_layer(like: nn.Module, weight: mx.array) -> nn.Module:
    """An unquantized layer with this matrix, and the class and bias that `like` has or had."""
    layer = _blank(like) if is_quantized(like) else copy.copy(like)
    layer._no_grad = set()  # A copy would share which weights are frozen.
    layer.weight = weight
    if "bias" in like:
        layer.bias = like.bias
    return layer.train(like.training)


def _blank(quantized: nn.Module) -> nn.Module:
    """The plain counterpart of a quantized layer, whose weight is yet to be set."""
    layer: nn.Module
    match kind_of(quantized):
        case "experts":
            layer = ExpertBank(1, 1, 1, bias=False)
        case "heads":
            from mlx_lm.models.mla import MultiLinear

            layer = MultiLinear(1, 1, 1)
        case "embedding":
            layer = Embedding(1, 1)
        case _:
            layer = getattr(quantized, "plain_class", nn.Linear)(1, 1, bias=False)
    return layer
