"""The least work that a token takes, and how near a rate comes to this machine's limits."""

import statistics
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import mlx.core as mx

from mlxgpt.architecture import Architecture
from mlxgpt.device import machine
from mlxgpt.device.timing import alternate, peak_flop_rate


class Cost(NamedTuple):
    """Of one useful token: padding and repeated prefixes count as work, and not as tokens."""

    flop: float
    bytes: float  # Weights and caches that must be read. Activations are left out.

    def share_of_peak(self, tokens_per_second: Sequence[float]) -> float:
        """Of arithmetic or of bandwidth, whichever is nearer its limit."""
        rate = statistics.median(tokens_per_second)
        return rate * max(self.flop / peak_flop_rate(), self.bytes / _peak_byte_rate())


def training_cost(
    arch: Architecture,
    bits: int | None,
    *,
    frozen: bool,
    keys: float,
    computed: float = 1,
    scored: float = 1,
    tokens_per_step: float,
) -> Cost:
    """`computed` and `scored` are the positions through the blocks and the head, for each token.
    `keys` is how many a query sees on average."""
    head = arch.vocab_size * arch.width
    matrices = computed * (arch.active_parameters - head) + scored * head
    flop = (4 if frozen else 6) * matrices + 3 * computed * _mixing_flop(arch, keys)
    return Cost(flop, 2 * _weight_bytes(arch.block_parameters + head, bits) / tokens_per_step)


def reading_cost(arch: Architecture, bits: int | None, tokens: int) -> Cost:
    blocks = arch.active_parameters - arch.vocab_size * arch.width
    flop = 2 * blocks + _mixing_flop(arch, tokens / 2)
    return Cost(flop, _weight_bytes(arch.block_parameters, bits) / tokens)


def decoding_cost(
    arch: Architecture, bits: int | None, keys: int, rows: int = 1, kv_bits: int | None = None
) -> Cost:
    """As if all rows chose the same experts."""
    cached = sum(
        2 * spec.kv_heads * spec.head_dim * min(keys, spec.window or keys)
        for spec in arch.attention_layers().values()
    )
    read = _weight_bytes(arch.active_parameters, bits) / rows + _weight_bytes(cached, kv_bits)
    return Cost(2 * arch.active_parameters + _mixing_flop(arch, keys), read)


def _mixing_flop(arch: Architecture, keys: float) -> float:
    layers = arch.attention_layers().values()
    return sum(4 * spec.heads * spec.head_dim * min(keys, spec.window or keys) for spec in layers)


def _weight_bytes(entries: int, bits: int | None) -> float:
    return entries * ((bits + 0.5) / 8 if bits else machine.compute_dtype().size)


@cache
def _peak_byte_rate() -> float:
    """Of one row times a matrix, which is how decoding reads weights."""
    rows = {"cpu": 2**14, "metal": 2**16, "cuda": 2**19}[machine.backend()]
    matrix = mx.contiguous(mx.broadcast_to(mx.random.normal((4096,)), (rows, 4096)))
    seconds = alternate({"": lambda: mx.eval(matrix[:1] @ matrix.T)}, 5)
    return float(matrix.nbytes / min(seconds[""]))
