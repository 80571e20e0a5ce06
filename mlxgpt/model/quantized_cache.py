"""Keys and values in 4 or 8 bits, for long contexts."""

from collections.abc import Sequence

import mlx.core as mx

from mlxgpt.errors import InputError
from mlxgpt.model.cache import Arrays, Cache, KeyValueCache, LayerCache

_GROUP_SIZES = {8: (64, 32), 4: (32,)}  # By bits, in order of preference.


def _group_size(width: int, bits: int) -> int:
    if not (sizes := [size for size in _GROUP_SIZES[bits] if width % size == 0]):
        raise InputError(
            f"--kv-bits needs a head size that is a multiple of 32; this model's is {width}."
        )
    return sizes[0]


def rounded(x: mx.array, bits: int) -> mx.array:
    """Keys or values as a `QuantizedCache` would give them back."""
    group_size = _group_size(x.shape[3], bits)
    codes, scales, biases = mx.quantize(x, group_size, bits)
    return mx.dequantize(codes, scales, biases, group_size, bits)


class QuantizedCache(KeyValueCache):
    """Holds the three arrays that `mx.quantize` makes of the keys, then those of the values."""

    def __init__(self, plain: KeyValueCache, bits: int) -> None:
        width = plain.arrays[0].shape[3]
        self.bits, self.group_size = bits, _group_size(width, bits)
        lead, dtype = plain.arrays[0].shape[:3], plain.arrays[0].dtype
        scales = mx.zeros((*lead, width // self.group_size), dtype)
        self.arrays = (mx.zeros((*lead, width * bits // 32), mx.uint32), scales, scales) * 2

    def _encoded(self, x: mx.array) -> Arrays:
        return tuple(mx.quantize(x, self.group_size, self.bits))

    def _decoded(self, stored: Sequence[mx.array]) -> mx.array:
        codes, scales, biases = stored
        return mx.dequantize(codes, scales, biases, self.group_size, self.bits)


def quantized(cache: Cache, bits: int) -> Cache:
    """For a new cache. Windows stay as they are, since they do not grow with the context."""

    def converted(layer: LayerCache) -> LayerCache:
        if isinstance(layer, KeyValueCache) and not layer.window:
            return QuantizedCache(layer, bits)
        return layer

    if bits not in _GROUP_SIZES:
        raise InputError(f"kv_bits must be 4 or 8, not {bits!r}.")
    return Cache(list(map(converted, cache.layers)))
