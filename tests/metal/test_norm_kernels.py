import mlx.core as mx
import numpy as np
import pytest
import torch
from support.kernels import DTYPES, assert_close, assert_like_torch, random, to_numpy, torch_norm

from mlxgpt import metal

EPS = 1e-5
F32, F16, BF16 = DTYPES
# Inputs under 8 entries lie in another address space; rows over 768 span SIMD groups.
CASES = [((1,), F32), ((1, 7), BF16), ((8,), F16), ((5, 3, 123), F32), ((3, 2056), F16)]
CASES += [((70, 384), dtype) for dtype in DTYPES] + [((3, 896), BF16), ((2, 1027), BF16)]
CASES += [((1, 96), F32)]  # A step of decoding, which on a CPU takes a way of its own.


def add_then_norm(x, residual, gain=None):
    return x + residual, torch_norm(x + residual, gain)


@pytest.mark.parametrize(("shape", "dtype"), CASES, ids=str)
def test_add_and_norm_with_a_gain(either, shape, dtype):
    inputs = [random(*shape, dtype=dtype, seed=n) for n in (0, 1)]
    gain = random(shape[-1], dtype=dtype, seed=2)
    assert_like_torch(lambda *xs: metal.add_rms_norm(*xs, EPS), add_then_norm, *inputs, gain)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_norm_with_a_float32_gain(either, dtype):
    x, gain = random(9, 40, dtype=dtype), random(40)
    assert_like_torch(lambda *xs: metal.rms_norm(*xs, EPS), torch_norm, x, gain)


def test_without_a_gain(either):
    x, residual = random(9, 40, dtype=BF16), random(9, 40, dtype=BF16, seed=1)
    assert_like_torch(lambda x: metal.rms_norm(x, None, EPS), torch_norm, x)
    assert_like_torch(lambda *xs: metal.add_rms_norm(*xs, None, EPS), add_then_norm, x, residual)


def test_teams_that_take_several_rows(either):
    x, gain = random(2101, 99), random(99)
    assert_like_torch(lambda *xs: metal.rms_norm(*xs, EPS), torch_norm, x, gain)


def test_views_that_are_transposed_or_start_off_a_boundary(either):
    gain = random(41)[1:]
    for x in (random(40, 9).T, random(361)[1:].reshape(9, 40)):
        assert_like_torch(lambda *xs: metal.rms_norm(*xs, EPS), torch_norm, x, gain)


def test_float16_squares_do_not_overflow_and_zeros_stay_zero(either):
    x = mx.stack([mx.full(40, 3e4), mx.zeros(40)]).astype(F16)
    wanted = mx.stack([mx.ones(40), mx.zeros(40)])
    assert_close(metal.rms_norm(x, mx.ones(40), EPS), wanted, 1e-3)


def test_no_rows(gpu):
    assert metal.rms_norm(mx.zeros((0, 8)), None, EPS).shape == (0, 8)


@pytest.mark.parametrize(("shape", "dtype"), [((5, 3, 123), F32), ((70, 384), BF16)], ids=str)
def test_dropout_before_the_add_drops_what_dropout_alone_would(either, shape, dtype):
    (seed,) = metal.new_seeds(1)
    factors = torch.tensor(to_numpy(metal.dropout(mx.ones(shape), 0.25, seed)))
    assert 0.2 < (factors == 0).float().mean() < 0.3
    assert_like_torch(
        lambda *xs: metal.add_rms_norm(*xs, EPS, dropout=0.25, seed=seed),
        lambda x, *others: add_then_norm(x * factors, *others),
        *(random(*shape, dtype=dtype, seed=n) for n in (0, 1)),
        random(shape[-1], dtype=dtype, seed=2),
    )


def test_seeds_drawn_together_differ():
    assert len({tuple(seed.tolist()) for seed in metal.new_seeds(25)}) == 25


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shapes", [[(8,), (3, 70, 96), (0, 8)], [(), (5, 1999)]], ids=str)
def test_global_norm(either, shapes, dtype):
    arrays = [300 * random(*shape, dtype=dtype) for shape in shapes]  # Squares overflow float16.
    wanted = np.linalg.norm(np.concatenate([to_numpy(x).ravel() for x in arrays]).astype(float))
    assert metal.global_norm(arrays).item() == pytest.approx(wanted, rel=1e-5)
