"""Keys and values in 4 or 8 bits, for long contexts."""

from typing import Any

import mlx.core as mx

from mlxgpt.errors import InputError
from mlxgpt.metal import QuantizeKv, quantize_kv, quantized_attention
from mlxgpt.model.cache import Arrays, Cache, KeyValueCache, LayerCache


def _form(keys: mx.array, bits: int) -> QuantizeKv:
    if (width := keys.shape[3]) % 32:
        raise InputError(
            f"--kv-bits needs a head size that is a multiple of 32; this model's is {width}."
        )
    return QuantizeKv(keys.dtype, width, bits)


def rounded(k: mx.array, v: mx.array, bits: int) -> Arrays:
    """Keys and values as a `QuantizedCache` would give them back."""
    return _form(k, bits).decoded((quantize_kv(k, v, bits),))


class QuantizedCache(KeyValueCache):
    """Holds the one array that `quantize_kv` makes of the keys and values."""

    def __init__(self, plain: KeyValueCache, bits: int) -> None:
        self._form = _form(plain.arrays[0], bits)
        self.arrays = (mx.zeros((*plain.arrays[0].shape[:3], self._form.row_words), mx.uint32),)

    def _encoded(self, k: mx.array, v: mx.array) -> Arrays:
        dtype = self._form.dtype
        return (quantize_kv(k.astype(dtype), v.astype(dtype), self._form.bits),)

    def _decoded(self, stored: Arrays) -> Arrays:
        return self._form.decoded(stored)

    def _attention(self, q: mx.array, stored: Arrays, filled: mx.array, **options: Any) -> mx.array:
        return quantized_attention(q, stored[0], filled, bits=self._form.bits, **options)


def quantized(cache: Cache, bits: int) -> Cache:
    """For a new cache. Windows stay as they are, since they do not grow with the context."""

    def converted(layer: LayerCache) -> LayerCache:
        if isinstance(layer, KeyValueCache) and not layer.window:
            return QuantizedCache(layer, bits)
        return layer

    if bits not in (4, 8):
        raise InputError(f"kv_bits must be 4 or 8, not {bits!r}.")
    return Cache(list(map(converted, cache.layers)))
