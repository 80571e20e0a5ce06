"""Brings a network that was just read into memory, in the precision that it will compute in."""

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxgpt import machine
from mlxgpt.errors import InputError
from mlxgpt.model.network import Network
from mlxgpt.model.quantize import dequantize, quantize, stored_bits
from mlxgpt.terminal import format_bytes

Precision = mx.Dtype | str | None  # None is what suits the device.

_DTYPES = {"float32": mx.float32, "bfloat16": mx.bfloat16, "float16": mx.float16}
_BYTES_AT_ONCE = 2**27


def parse_dtype(dtype: mx.Dtype | str) -> mx.Dtype:
    if isinstance(dtype, mx.Dtype):
        return dtype
    if dtype not in _DTYPES:
        raise InputError(f"The precision must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    return _DTYPES[dtype]


def settle(network: Network, dtype: Precision, bits: int | None) -> None:
    # TeachableLLM's models are tiny, and their makers know them in float32.
    is_teachable = network.architecture.family.startswith("teachable")
    dtype = parse_dtype(dtype or (mx.float32 if is_teachable else machine.compute_dtype()))
    if bits is not None:
        if (stored_bits(network) or 0) > bits:
            dequantize(network)
        # Before the cast, so that the same codes result whatever the device computes in.
        quantize(network, bits)
    network.set_dtype(dtype)
    if bits is None and _is_better_unpacked(network):
        dequantize(network)
    network.eval()
    _read_in(network)


def _is_better_unpacked(network: Network) -> bool:
    """A CPU multiplies plain float32 several times faster, so packing is kept only for room."""
    if machine.backend() != "cpu" or stored_bits(network) is None:
        return False
    return 4 * network.architecture.parameters < machine.memory_limit() // 2


def _read_in(network: Network) -> None:
    """A piece at a time, so that the stored copy and the converted one never both exist whole."""
    tensors = list(dict(tree_flatten(network.parameters())).values())
    needed, limit = sum(tensor.nbytes for tensor in tensors), machine.memory_limit()
    if needed > limit:
        raise InputError(
            f"The weights take {format_bytes(needed)}, and this machine has room for "
            f"{format_bytes(limit)}. Use --bits 4, or a smaller model."
        )
    pending: list[mx.array] = []
    size = 0
    for tensor in tensors:
        pending.append(tensor)
        size += tensor.nbytes
        if size > _BYTES_AT_ONCE:
            mx.eval(pending)
            pending, size = [], 0
    mx.eval(pending)
    mx.clear_cache()
