import mlx.core as mx
import numpy as np
import pytest
from support.kernels import DTYPES, ran_custom, random

from mlxgpt import metal
from mlxgpt.metal import QuantizeKv
from mlxgpt.metal.ops.quantized_product import QuantizedProduct
from mlxgpt.metal.verdicts import check

F32, F16, BF16 = DTYPES
TOLERANCES = {F32: 3e-3, F16: 5e-3, BF16: 3e-2}


def wide(x):
    return np.array(x.astype(F32), np.float64)


def unpacked(words, scales, biases, bits):
    steps = (np.array(words)[..., None] >> np.arange(0, 32, bits)) & (2**bits - 1)
    groups = steps.reshape(*scales.shape, -1)
    entries = groups * wide(scales)[..., None] + wide(biases)[..., None]
    return entries.reshape(*scales.shape[:-1], -1)


ACTIVATIONS = {
    metal.SILU: lambda x: x / (1 + np.exp(-x)),
    metal.GELU_TANH: lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}


@pytest.mark.parametrize(
    ("lead", "width", "outputs", "bits", "group_size", "dtype", "unit"),
    [
        ((1,), 32, 1, 4, 32, F32, None),  # So small that Metal has it in another address space.
        ((1, 1), 2560, 37, 4, 64, BF16, None),
        ((2,), 896, 22, 8, 64, F16, metal.GELU_TANH),
        ((2, 2), 9728, 6, 4, 128, F32, metal.SILU),
        ((8,), 96, 19, 8, 32, BF16, None),
        ((8,), 4096, 10, 4, 64, BF16, metal.SILU),
        ((1,), 25600, 5, 4, 64, F32, None),
    ],
    ids=str,
)
def test_a_few_rows_times_a_matrix(either, lead, width, outputs, bits, group_size, dtype, unit):
    x = random(*lead, width, dtype=dtype)
    weights = random(outputs, width, dtype=dtype, seed=1) * width**-0.5
    matrix = mx.quantize(weights, group_size, bits)
    if either == "builtin":  # On a CPU, MLX would sum in half precision.
        x, matrix = x.astype(F32), (matrix[0], *(part.astype(F32) for part in matrix[1:]))
    with metal.forward_only():
        found = metal.quantized_product(x, matrix, bits, unit)
    expected = wide(x) @ unpacked(*matrix, bits).T
    if unit:
        gates, values = np.split(expected, 2, axis=-1)
        expected = ACTIVATIONS[unit](gates) * values
    assert (found.dtype, found.shape) == (x.dtype, expected.shape)
    np.testing.assert_allclose(wide(found), expected, atol=TOLERANCES[dtype])
    assert ran_custom("quantized_product") == (either == "custom")


@pytest.mark.parametrize(("rows", "bits", "dtype"), [(3, 4, F32), (1, 6, F32), (1, 4, BF16)])
def test_other_products_are_left_to_mlx(custom, rows, bits, dtype):
    # Two groups wide: with one, MLX's own float32 product is wrong on an H100.
    x, matrix = random(rows, 128, dtype=dtype), mx.quantize(random(8, 128), 64, bits)
    with metal.forward_only():
        found = metal.quantized_product(x, matrix, bits)
    assert mx.array_equal(found, mx.quantized_matmul(x, *matrix, bits=bits))
    assert "quantized_product" not in metal.kernels_used()


def test_a_product_has_a_gradient_unless_that_is_waived(custom):
    x, matrix = random(1, 64), mx.quantize(random(8, 64), 64, 4)
    gradient = mx.grad(lambda x: metal.quantized_product(x, matrix, 4).sum())(x)
    np.testing.assert_allclose(wide(gradient)[0], unpacked(*matrix, 4).sum(axis=0), atol=1e-2)


@pytest.mark.parametrize(
    ("bits", "width", "dtype", "tokens"),
    [(8, 128, BF16, 1), (8, 96, F32, 5), (4, 32, F16, 3), (4, 256, F32, 9)],
    ids=str,
)
def test_keys_and_values_are_rounded_as_mlx_rounds_them(either, bits, width, dtype, tokens):
    k, v = (random(2, 3, tokens, width, dtype=dtype, seed=seed) for seed in (0, 1))
    k[0, 0], v[0, 1], v[1, 2] = 0, 7, v[1, 2] + 20  # No range at all, and none around zero.
    form = QuantizeKv(dtype, width, bits)
    for x, found in zip((k, v), form.decoded([metal.quantize_kv(k, v, bits)]), strict=True):
        matrix = mx.quantize(x, form.group_size, bits)
        step = np.repeat(abs(wide(matrix[1])), form.group_size, axis=3)
        gaps = abs(wide(found) - wide(mx.dequantize(*matrix, form.group_size, bits)))
        # An entry halfway between two steps may go to either.
        assert (gaps <= 1.01 * step + TOLERANCES[dtype]).all()
        assert (gaps > step / 2 + 1e-6).mean() < 0.01
    assert ran_custom("quantize_kv") == (either == "custom")


PRODUCT, ROUNDING = QuantizedProduct(BF16, 128, 4, 64, 2, metal.SILU), QuantizeKv(BF16, 64, 8)


@pytest.mark.parametrize(
    ("operation", "file", "old", "new"),
    [
        (PRODUCT, "steps.h", "word >> (bit % 8)", "word"),
        (PRODUCT, "quantized_product.metal", " * totals.at[1]", ""),
        (ROUNDING, "quantize_kv.metal", "<< (i * BITS)", "<< (i / 2 * 2 * BITS)"),
        (ROUNDING, "quantize_kv.metal", "<T>(bias)", "<T>(-bias)"),
    ],
)
def test_the_self_check_passes_them_and_catches_a_fault(gpu, spoil, operation, file, old, new):
    assert check(operation).failure is None
    spoil(file, old, new)
    assert "disagrees" in check(operation).failure
