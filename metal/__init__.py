"""Fused operations: our Metal kernels where they are correct and faster, else MLX's own."""

from mlxgpt.metal.dispatch import (
    check_kernel_choice,
    kernel_choice,
    kernels_used,
    use_kernels,
    using_kernels,
)
from mlxgpt.metal.operation import forward_only
from mlxgpt.metal.ops.attention import attention, attention_weights, scores_kept
from mlxgpt.metal.ops.cached_attention import cached_attention, quantized_attention
from mlxgpt.metal.ops.dropout import dropout, new_seeds
from mlxgpt.metal.ops.gate import GELU_TANH, SILU, SigmoidUnit, gate
from mlxgpt.metal.ops.gated_delta import DeltaWeights, gated_delta
from mlxgpt.metal.ops.global_norm import global_norm
from mlxgpt.metal.ops.lineage import MOST_OPEN_FORKS, Lineage
from mlxgpt.metal.ops.mask import Tree
from mlxgpt.metal.ops.quantize_kv import QuantizeKv, quantize_kv
from mlxgpt.metal.ops.quantized_product import quantized_product
from mlxgpt.metal.ops.rms_norm import add_rms_norm, rms_norm
from mlxgpt.metal.ops.rope import Positions, Rotation, rope
from mlxgpt.metal.ops.short_conv import short_conv
from mlxgpt.metal.ops.softmax import masked_softmax
from mlxgpt.metal.ops.split_qkv import split_qkv
from mlxgpt.settings import KernelChoice

__all__ = [
    "GELU_TANH",
    "MOST_OPEN_FORKS",
    "SILU",
    "DeltaWeights",
    "KernelChoice",
    "Lineage",
    "Positions",
    "QuantizeKv",
    "Rotation",
    "SigmoidUnit",
    "Tree",
    "add_rms_norm",
    "attention",
    "attention_weights",
    "cached_attention",
    "check_kernel_choice",
    "dropout",
    "forward_only",
    "gate",
    "gated_delta",
    "global_norm",
    "kernel_choice",
    "kernels_used",
    "masked_softmax",
    "new_seeds",
    "quantize_kv",
    "quantized_attention",
    "quantized_product",
    "rms_norm",
    "rope",
    "scores_kept",
    "short_conv",
    "split_qkv",
    "use_kernels",
    "using_kernels",
]
