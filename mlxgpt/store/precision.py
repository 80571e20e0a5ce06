"""Brings a network that was just read into memory, in the precision that it will compute in."""

from collections.abc import Iterator

import mlx.core as mx

from mlxgpt.device import machine
from mlxgpt.errors import InputError
from mlxgpt.metal import using_kernels
from mlxgpt.model.network import Network, Trace, flattened
from mlxgpt.model.quantize import dequantize, quantize, stored_bits
from mlxgpt.store.bundle import Unread
from mlxgpt.terminal import format_bytes

Precision = mx.Dtype | str | None  # None is what suits the device.

_DTYPES = {"float32": mx.float32, "bfloat16": mx.bfloat16, "float16": mx.float16}
_FIT_FOR_FLOAT16 = ("llama", "mistral", "mixtral", "phi3", "qwen3", "qwen3_moe")
_LARGEST_FOR_FLOAT16 = 2**14  # A quarter of its range.
_BYTES_AT_ONCE = 2**27
_MOST_CACHED = 2**29  # Of freed buffers, which MLX keeps for reuse.


def parse_dtype(dtype: mx.Dtype | str) -> mx.Dtype:
    if isinstance(dtype, mx.Dtype):
        return dtype
    if dtype not in _DTYPES:
        raise InputError(f"The precision must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    return _DTYPES[dtype]


def settle(
    network: Network,
    dtype: Precision,
    bits: int | None,
    unread: Unread | None = None,
    lazy: bool = False,
) -> None:
    """With `lazy`, stored tensors stay in `unread`, and nothing is read or computed yet."""
    lazy = lazy and bool(unread)
    unread = unread or _by_module(network)
    dtype = parse_dtype(dtype or _suitable_dtype(network))
    if bits is not None:
        if (stored_bits(network) or 0) > bits:
            dequantize(network, network.modules() if network.can_export else None)
        # Before the cast, so that the same codes result whatever the device computes in.
        quantize(network, bits)
    network.set_dtype(dtype)
    if bits is None and _is_better_dequantized(network):
        dequantize(network)
    network.eval()
    if not lazy:
        read_in(network, unread)


def _suitable_dtype(network: Network) -> mx.Dtype:
    family = network.architecture.family
    if family.startswith("teachable"):  # These are tiny, and their makers know them in float32.
        return mx.float32
    tensors = (x for group in _by_module(network).values() for x in group)
    floats = (x for x in tensors if mx.issubdtype(x.dtype, mx.floating))
    is_half = max(floats, key=lambda x: x.size).dtype == mx.float16
    # M1 and M2 only emulate bfloat16, so float16 is kept. Gemma's activations overflow it.
    if is_half and machine.backend() == "metal" and not family.startswith("gemma"):
        return mx.float16
    return machine.compute_dtype()


def prefer_float16(network: Network, start_ids: list[int]) -> None:
    """For generation where bfloat16 is slow, if a trial pass stays far from overflowing.

    A model's largest activations come at its first tokens, and hardly depend on what they are.
    """
    arch = network.architecture
    if not machine.emulates_bfloat16() or arch.family not in _FIT_FOR_FLOAT16:
        return
    ids = [*start_ids, *(arch.vocab_size // n for n in (2, 3, 5))][: arch.context]
    trace = Trace(with_attention=False)
    with using_kernels("builtin"):  # Ours would each check themselves for this one pass.
        network(mx.array([ids]), trace=trace)
    hidden = mx.stack(trace.hidden)
    if hidden.dtype == mx.bfloat16 and mx.all(mx.abs(hidden) < _LARGEST_FOR_FLOAT16):
        network.set_dtype(mx.float16)
        read_in(network, {})


def _by_module(network: Network) -> Unread:
    groups: Unread = {}
    for name, tensor in flattened(network.parameters()).items():
        groups.setdefault(module_of(name), []).append(tensor)
    return groups


def module_of(parameter: str) -> str:
    """The path under which `Unread` lists it. A `Joined` layer is one module."""
    return parameter.rpartition(".")[0].partition(".pieces.")[0]


def _is_better_dequantized(network: Network) -> bool:
    """A CPU multiplies plain float32 several times faster, so it quantizes only to save memory."""
    if machine.backend() != "cpu" or stored_bits(network) is None:
        return False
    return 4 * network.architecture.parameters < machine.memory_limit() // 2


def read_in(network: Network, unread: Unread) -> None:
    """A piece at a time, so that the stored copy and the converted one never both exist whole.

    Each piece is read before it is converted: macOS ends GPU work that waits on a slow drive.
    """
    groups, limit = _by_module(network), machine.memory_limit()
    sizes = {path: sum(tensor.nbytes for tensor in group) for path, group in groups.items()}
    if (needed := sum(sizes.values())) > limit:
        raise InputError(
            f"The weights take {format_bytes(needed)}, and this machine has room for "
            f"{format_bytes(limit)}. Use --bits 4, or a smaller model."
        )
    stored = {path: sum(tensor.nbytes for tensor in unread.get(path, ())) for path in groups}
    for paths in _pieces({path: max(sizes[path], stored[path]) for path in groups}):
        mx.eval([unread.pop(path, []) for path in paths])
        mx.eval([groups[path] for path in paths])
        if mx.get_cache_memory() > _MOST_CACHED:
            mx.clear_cache()
    unread.clear()
    mx.clear_cache()


def _pieces(sizes: dict[str, int]) -> Iterator[list[str]]:
    """The largest come first, while there is most room for their stored copies."""
    paths, total = [], 0
    for path in sorted(sizes, key=sizes.__getitem__, reverse=True):
        paths.append(path)
        if (total := total + sizes[path]) > _BYTES_AT_ONCE:
            yield paths
            paths, total = [], 0
    yield paths
