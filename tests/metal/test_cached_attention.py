from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from support.kernels import DTYPES, ON_GPU, assert_close, ran_custom, random

from mlxgpt import metal
from mlxgpt.metal import QuantizeKv, launch
from mlxgpt.metal.ops.cached_attention import CachedAttention
from mlxgpt.metal.verdicts import check

F32, F16, BF16 = DTYPES
TOLERANCES = {F32: 2e-2 if ON_GPU else 1e-4, F16: 1e-2, BF16: 6e-2}


def one_query_at_a_time(q, keys, values, lengths, scale, window=None, sinks=None):
    q, keys, values = (np.array(x.astype(mx.float32), np.float64) for x in (q, keys, values))
    mixed = np.zeros_like(q)
    for row, head, query in np.ndindex(q.shape[:3]):
        end = lengths[row] + query + 1
        seen = row, head * keys.shape[1] // q.shape[1], slice(max(0, end - (window or end)), end)
        weights = np.exp(keys[seen] @ q[row, head, query] * scale)
        sunk = 0 if sinks is None else np.exp(sinks[head].item())
        mixed[row, head, query] = weights @ values[seen] / (weights.sum() + sunk)
    return mixed


def sample(lengths, queries, width, dtype=F32, heads=(4, 2), spare=0):
    batch, capacity = len(lengths), max(lengths) + queries + spare
    q = random(batch, heads[0], queries, width, dtype=dtype)
    return q, *(random(batch, heads[1], capacity, width, dtype=dtype, seed=n) for n in (1, 2))


def assert_attends(q, keys, values, lengths, stored=None, bits=None, **options):
    scale = 2 * q.shape[3] ** -0.5
    attend = metal.cached_attention
    if bits:
        attend, stored = (
            partial(metal.quantized_attention, bits=bits),
            [metal.quantize_kv(keys, values, bits)],
        )
        keys, values = QuantizeKv(q.dtype, q.shape[3], bits).decoded(stored)
    with metal.forward_only():
        found = attend(q, *(stored or (keys, values)), mx.array(lengths), scale=scale, **options)
    expected = one_query_at_a_time(q, keys, values, lengths, scale, **options)
    assert found.dtype == q.dtype
    np.testing.assert_allclose(np.array(found.astype(F32)), expected, atol=TOLERANCES[q.dtype])


@pytest.mark.parametrize(
    ("lengths", "queries", "width", "window", "dtype", "heads"),
    [
        ([0], 1, 8, None, F32, (4, 2)),
        ([6, 0, 7], 1, 64, None, BF16, (4, 2)),
        ([0, 15, 16, 17, 3, 40, 8, 1], 1, 64, None, BF16, (4, 2)),
        ([150], 8, 64, None, BF16, (4, 2)),
        ([33, 2], 3, 24, 11, F16, (4, 2)),
        ([21], 2, 256, 1, F32, (4, 2)),
        ([40], 1, 512, None, BF16, (8, 1)),
        ([700, 0, 130], 1, 128, None, F32, (4, 2)),  # From here on, the keys are split.
        ([650, 3], 16, 16, None, F32, (7, 1)),
        ([900], 5, 16, 600, F32, (2, 2)),
        ([600, 20], 150, 16, None, F32, (4, 2)),
    ],
    ids=str,
)
def test_each_query_sees_its_own_stretch_of_the_cache(
    either, lengths, queries, width, window, dtype, heads
):
    assert_attends(*sample(lengths, queries, width, dtype, heads), lengths, window=window)
    assert ran_custom("cached_attention") == (either == "custom")


@pytest.mark.parametrize("lengths", [[9, 0], [600, 1]], ids=str)
@pytest.mark.parametrize("queries", [1, 5])
def test_a_sink_counts_once_however_the_keys_are_split(either, lengths, queries):
    inputs = sample(lengths, queries, 16, heads=(8, 1))
    assert_attends(*inputs, lengths, sinks=random(8) + 5)


@pytest.mark.parametrize(
    ("bits", "width", "dtype", "lengths", "queries", "window"),
    [
        (8, 128, BF16, [600, 17], 1, None),
        (4, 96, F32, [70], 3, None),
        (4, 32, F16, [0], 1, None),
        (8, 256, F32, [30], 20, None),
        (8, 96, BF16, [900, 650], 2, 600),
        (4, 512, BF16, [40], 1, None),
    ],
    ids=str,
)
def test_a_quantized_cache(either, bits, width, dtype, lengths, queries, window):
    assert_attends(*sample(lengths, queries, width, dtype), lengths, bits=bits, window=window)
    assert ran_custom("cached_attention") == (either == "custom")


@pytest.mark.parametrize(("queries", "spare"), [(1, 40), (1, 900), (70, 900)])
def test_nothing_outside_a_rows_window_and_length_is_read(custom, queries, spare):
    lengths, window = [700, 37] if spare > 100 else [200, 37], 600 if spare > 100 else 90
    q, keys, values = sample(lengths, queries, 16, spare=spare)
    ahead = mx.arange(keys.shape[2])[:, None] - mx.array(lengths)[:, None, None, None]
    spoiled = [mx.where((ahead >= queries) | (ahead <= -window), mx.nan, x) for x in (keys, values)]
    assert_attends(q, keys, values, lengths, spoiled, window=window)


def test_a_length_past_the_capacity_reads_nothing_out_of_bounds(custom):
    q, keys, values = sample([20], 3, 16)
    assert mx.isfinite(metal.cached_attention(q, keys, values, mx.array([500]), scale=0.3)).all()


@pytest.mark.parametrize(
    ("length", "window", "kernels"),
    [(255, None, 1), (4095, 100, 1), (4095, None, 2)],
)
def test_only_a_long_walk_takes_a_second_dispatch(custom, monkeypatch, length, window, kernels):
    launched, build = [], launch._build
    monkeypatch.setattr(launch, "_build", lambda *args: launched.append(args[1]) or build(*args))
    assert_attends(*sample([length], 1, 16), [length], window=window)
    assert len(launched) == kernels


@pytest.mark.parametrize("bits", [None, 8])
def test_queries_and_sinks_have_a_gradient(either, bits):
    q, *cache = sample([17], 3, 32)
    stored = [metal.quantize_kv(*cache, bits)] if bits else cache
    plain = QuantizeKv(F32, 32, bits).decoded(stored) if bits else cache
    attend = partial(metal.quantized_attention, bits=bits) if bits else metal.cached_attention

    def gradients(attend, *more):
        inputs = [q, random(4)]
        return mx.vjp(lambda q, sinks: attend(q, *more, scale=0.3, sinks=sinks), inputs, [q])[1]

    found = gradients(attend, *stored, mx.array([17]))
    for ours, wanted in zip(found, gradients(metal.attention, *plain), strict=True):
        assert_close(ours, wanted, TOLERANCES[F32])


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("mask.h", "key.place <= query.place &&", "key.place <= query.place + 1 &&"),
        ("attention_merge.metal", "sum += weight;", "sum += 1.0f;"),
        ("quantized.h", "side * WIDTH +", ""),
    ],
)
def test_the_self_check_passes_it_and_catches_a_fault(gpu, spoil, file, old, new):
    operation = CachedAttention(BF16, 4, 2, 64, 0.2, None, False, 4, 4, True)
    assert check(operation).failure is None
    spoil(file, old, new)
    assert "disagrees" in check(operation).failure


Q, CACHE, LENGTHS = mx.zeros((2, 4, 1, 64)), mx.zeros((2, 2, 9, 64)), mx.array([0, 0])
WRONG = {
    "lengths (1,)": (CACHE, CACHE, LENGTHS[:1]),
    "of q's width": (CACHE[..., :8], CACHE[..., :8], LENGTHS),
    "keys and values alike": (CACHE[:, :, :5], CACHE, LENGTHS),
}


@pytest.mark.parametrize("named", WRONG)
def test_a_wrong_argument_is_named(named):
    with pytest.raises(ValueError) as caught:
        metal.cached_attention(Q, *WRONG[named], scale=1.0)
    assert named in str(caught.value)


@pytest.mark.parametrize(("bits", "dtype"), [(4, F32), (8, BF16)])
def test_a_cache_that_was_quantized_otherwise_is_refused(bits, dtype):
    cache = metal.quantize_kv(CACHE.astype(dtype), CACHE.astype(dtype), bits)
    with pytest.raises(ValueError, match="in 8 bits, of q's width and dtype"):
        metal.quantized_attention(Q, cache, LENGTHS, bits=8, scale=1.0)
