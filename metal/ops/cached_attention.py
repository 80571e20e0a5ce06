"""Attention over a preallocated KV cache. Row lengths are an array, so shapes stay fixed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import mlx.core as mx

from mlxgpt.device.machine import backend
from mlxgpt.integers import ceil_div, power_of_two
from mlxgpt.metal.dispatch import record, run
from mlxgpt.metal.launch import launch
from mlxgpt.metal.operation import (
    Arrays,
    Case,
    Inputs,
    Operation,
    float_vjp,
    is_forward_only,
    noise,
    require,
)
from mlxgpt.metal.ops.mask import Mask, MaskArrays
from mlxgpt.metal.ops.mlx_attention import SHORT_QUERIES, mix, scores_of, softmax_with_sinks
from mlxgpt.metal.ops.quantize_kv import QuantizeKv
from mlxgpt.metal.ops.tiling import Tiling, can_tile, parts_to_fill_gpu, tiling_of

_MOST_DECODED = 16  # More queries than this are a prompt.
_PROMPT_QUERIES = 128  # What stands for a prompt in checks and timings.
_MOST_UNSPLIT_KEYS = 512  # Up to here, a second dispatch would cost more than it saves.
_LEAST_KEYS_IN_PART = 128
_MERGING_LANES = 16
# The shapes that stand for all others when the routes are timed.
_TRIAL_BATCHES = (1, 4, 16)
_TRIAL_CAPACITIES = (512, 2048, 8192)
_MOST_TRIAL_ENTRIES = 2**25


def cached_attention(
    q: mx.array,
    keys: mx.array,
    values: mx.array,
    lengths: mx.array,
    *,
    scale: float,
    window: int | None = None,
    sinks: mx.array | None = None,
) -> mx.array:
    """Query t of q (B, H, T, D) sees keys (B, Hk, capacity, D) up to `lengths[b] + t`."""
    fits = q.ndim == keys.ndim == 4 and keys.shape == values.shape and keys.shape[3] == q.shape[3]
    needs = "four axes, and keys and values alike and of q's width"
    require(fits, "cached_attention", needs, q=q, keys=keys, values=values)
    return _attend(q, keys, values, lengths, scale, window, sinks, bits=None)


def quantized_attention(
    q: mx.array,
    cache: mx.array,
    lengths: mx.array,
    *,
    bits: int,
    scale: float,
    window: int | None = None,
    sinks: mx.array | None = None,
) -> mx.array:
    """As `cached_attention`, over what `quantize_kv` made of keys and values in q's dtype."""
    fits = q.ndim == cache.ndim == 4 and cache.dtype == mx.uint32
    fits = fits and cache.shape[3] == QuantizeKv(q.dtype, q.shape[3], bits).row_words
    needs = f"a cache that quantize_kv made in {bits} bits, of q's width and dtype"
    require(fits, "quantized_attention", needs, q=q, cache=cache)
    return _attend(q, cache, None, lengths, scale, window, sinks, bits)


def _attend(
    q: mx.array,
    k: mx.array,
    v: mx.array | None,
    lengths: mx.array,
    scale: float,
    window: int | None,
    sinks: mx.array | None,
    bits: int | None,
) -> mx.array:
    fits = q.shape[0] == k.shape[0] and q.shape[1] % k.shape[1] == 0
    needs = "a cache with q's batch and a divisor of its heads, and a length a row"
    fits = fits and lengths.shape == q.shape[:1]
    require(fits, "cached_attention", needs, q=q, keys=k, lengths=lengths)
    _, heads, queries, width = q.shape
    if sinks is not None:
        require(sinks.shape == (heads,), "cached_attention", "a sink a head", q=q, sinks=sinks)
        sinks = sinks.astype(q.dtype)
    operation = CachedAttention(
        q.dtype,
        heads,
        k.shape[1],
        width,
        scale,
        window,
        sinks=sinks is not None,
        bits=bits,
        queries=power_of_two(queries) if queries <= _MOST_DECODED else _PROMPT_QUERIES,
    )
    others = sinks, k, v, lengths
    alike = v is None or q.dtype == k.dtype == v.dtype
    if backend() != "cpu" and q.size and k.size and alike and can_tile(q.dtype, width):
        return run(operation.for_cache(q.shape[0], queries, k.shape[2]), q, *others)[0]
    record(operation.name, "builtin")
    return operation.builtin(q, *others)[0]


@dataclass(frozen=True)
class CachedAttention(Operation):
    """Takes q, sinks, keys, values and lengths. With `bits`, the keys hold the values too."""

    heads: int
    kv_heads: int
    width: int
    scale: float
    window: int | None
    sinks: bool = False
    bits: int | None = None
    queries: int = 1  # What the kernel is shaped for. It takes any number.
    splits: bool = False  # Threadgroups share out the keys, and a second kernel merges.

    check_length = 150  # More than one tile for each of two parts.
    follows_doctor = False

    @property
    def name(self) -> str:
        return "cached_attention"

    @property
    def has_gradient(self) -> bool:
        return False

    def for_cache(self, batch: int, queries: int, capacity: int) -> "CachedAttention":
        long = self._most_seen(capacity) > _MOST_UNSPLIT_KEYS
        return (
            replace(self, splits=True)
            if long and self._parts(batch, queries, capacity) > 1
            else self
        )

    def trial(self, *inputs: Any) -> Case | None:
        """On CUDA, MLX's masked route makes cuDNN plan each new shape, so ours always runs. So it
        does when decoding from a quantized cache, all of which MLX would unpack at each step."""
        if backend() == "cuda" or (self.bits and self.queries <= _MOST_DECODED):
            return None
        rows, _, capacity, _ = inputs[2].shape
        batch = max(n for n in _TRIAL_BATCHES if n <= rows)
        capacity = next((n for n in _TRIAL_CAPACITIES if capacity <= n), _TRIAL_CAPACITIES[-1])
        affordable = _MOST_TRIAL_ENTRIES // (2 * batch * self.kv_heads * self.width)
        return self.case(batch, min(capacity, max(affordable, _TRIAL_CAPACITIES[0])))

    def case(self, batch: int, capacity: int) -> Case:
        bits = f" of {self.bits} bits" if self.bits else ""
        detail = f"{capacity * 3 // 4:,} keys{bits}"
        return Case(self, batch, capacity, "small", chained=True, detail=detail)

    def reference(self, *inputs: Any) -> Arrays:
        q, sinks, keys, values, lengths = self._unpacked(inputs)
        visible = self._visible(lengths, q.shape[2], keys.shape[2])
        scores = mx.where(visible, scores_of(q * self.scale, keys), mx.finfo(q.dtype).min)
        return (mix(softmax_with_sinks(scores, sinks), values),)

    def builtin(self, *inputs: Any) -> Arrays:
        if self.sinks and not is_forward_only():  # MLX's kernels give sinks no gradient.
            return self.reference(*inputs)
        q, sinks, keys, values, lengths = self._unpacked(inputs)
        batch, heads, queries, width = q.shape
        fold = self._fold(queries)
        folded = q.reshape(batch, heads // fold, fold * queries, width)
        mask = mx.tile(self._visible(lengths, queries, keys.shape[2]), (1, 1, fold, 1))
        if backend() == "cuda":
            # Additive, since MLX would convert a boolean mask only after repeating it per head.
            mask = mx.where(mask, 0, mx.array(mx.finfo(q.dtype).min, q.dtype))
        elif batch > 1 and folded.shape[2] <= SHORT_QUERIES:
            # Or MLX would copy the mask in every layer, as it broadcasts over heads but not rows.
            mask = mx.repeat(mask, folded.shape[1], axis=1)
        mixed = mx.fast.scaled_dot_product_attention(
            folded, keys, values, scale=self.scale, mask=mask, sinks=sinks
        )
        return (mixed.reshape(q.shape),)

    def forward(self, *inputs: Any) -> Arrays:
        names = ("q", "sinks", "k", "v", "lengths")
        arrays = {**dict(zip(names, inputs, strict=True)), **MaskArrays().for_kernel()}
        q = arrays["q"] = arrays["q"].swapaxes(1, 2)  # As `split_qkv` stores it: nothing is copied.
        batch, queries, heads, width = q.shape
        parts = max(2, self._parts(batch, queries, arrays["k"].shape[2])) if self.splits else 1
        tiling = self._tiling
        constants = {
            **Mask(window=self.window).constants(),
            **tiling.constants(),
            **(self._form.constants() if self._form else {}),
            "HEADS": heads,
            "KV_HEADS": self.kv_heads,
            "WIDTH": width,
            "SCALE": float(self.scale),
            "THRESHOLD": 0,
        }
        wanted = {
            "out": ((parts, *q.shape), mx.float32) if self.splits else (q.shape, self.dtype),
            "log_sums": ((parts, batch, heads, queries), mx.float32),
        }
        threads = parts * self._threadgroups(batch, queries) * tiling.threads
        out, log_sums = launch(
            "attention", self.dtype, constants, arrays, wanted, threads, group=tiling.threads
        )
        if self.splits:
            (out,) = launch(
                "attention_merge",
                self.dtype,
                {"HEADS": heads, "WIDTH": width, "LANES": _MERGING_LANES},
                {"parts": out, "log_sums": log_sums},
                {"out": (q.shape, self.dtype)},
                q.size // 8 * _MERGING_LANES,
            )
        return (out.swapaxes(1, 2),)

    def backward(self, inputs: Sequence[Any], cotangents: Arrays, outputs: Arrays) -> Inputs:
        """Nothing trains through a cache, so the reference's gradient will do."""
        gradients = iter(float_vjp(self.reference, inputs, cotangents)[1])
        before_integers = inputs[: -3 if self.bits else -1]
        return [None if x is None else next(gradients) for x in before_integers]

    def sample(self, batch: int, length: int) -> Inputs:
        """A cache of `length` places, of which the first row fills three quarters."""
        queries = min(self.queries, ceil_div(length, 4))
        q = noise(0, (batch, queries, self.heads, self.width), self.dtype).swapaxes(1, 2)
        q /= self.scale * self.width**0.5  # Large scores would magnify rounding.
        k, v = (noise(n, (batch, self.kv_heads, length, self.width), self.dtype) for n in (1, 2))
        stored = (*self._form.reference(k, v), None) if self._form else (k, v)
        sinks = noise(3, (self.heads,), self.dtype) if self.sinks else None
        lengths = mx.array([length * 3 // 4 // (1 + row % 2) for row in range(batch)])
        return q, sinks, *stored, lengths

    @property
    def _form(self) -> QuantizeKv | None:
        return QuantizeKv(self.dtype, self.width, self.bits) if self.bits else None

    @property
    def _tiling(self) -> Tiling:
        rows = self.queries * self.heads // self.kv_heads
        return tiling_of("attention", self.dtype, self.width, rows)

    def _threadgroups(self, batch: int, queries: int) -> int:
        rows = queries * self.heads // self.kv_heads
        return batch * self.kv_heads * ceil_div(rows, self._tiling.rows)

    def _most_seen(self, capacity: int) -> int:
        return min(capacity, self.window or capacity)

    def _parts(self, batch: int, queries: int, capacity: int) -> int:
        most = self._most_seen(capacity) // _LEAST_KEYS_IN_PART
        return parts_to_fill_gpu(self._threadgroups(batch, queries), most)

    def _unpacked(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        q, sinks, keys, values, lengths = inputs
        if self._form:
            keys, values = (
                x.astype(q.dtype) for x in self._form.decoded((mx.stop_gradient(keys),))
            )
        return q, sinks, keys, values, lengths

    def _visible(self, lengths: mx.array, queries: int, capacity: int) -> mx.array:
        distance = lengths[:, None, None, None] + _arange(queries)[:, None] - _arange(capacity)
        return (distance >= 0) & (distance < (self.window or capacity))

    def _fold(self, queries: int) -> int:
        """How many query heads of a GQA group to fold into the query axis, so MLX stays fused.

        On CUDA, the fused kernel takes a mask only with several queries. On Metal, the kernel for
        few queries needs queries times group size to be at most 32. A sink belongs to a whole head.
        """
        group = 1 if self.sinks else self.heads // self.kv_heads
        if backend() == "metal":
            return group if queries <= SHORT_QUERIES and queries * group > 32 else 1
        return group if queries == 1 else 1


@lru_cache(maxsize=32)
def _arange(count: int) -> mx.array:
    """Cached, so that all layers build the mask from one array and `mx.compile` merges them."""
    return mx.array(list(range(count)), mx.int32)


def timing_cases(batch: int) -> list[Case]:
    """One token: after a short chat with a 0.5B model, and after a long prompt with a 4B one."""
    small = CachedAttention(mx.bfloat16, 14, 2, 64, 64**-0.5, None)
    large = CachedAttention(mx.bfloat16, 32, 8, 128, 128**-0.5, None, splits=True)
    quantized = replace(large, bits=8)
    return [small.case(1, 512), large.case(1, 8192), quantized.case(1, 8192)]
