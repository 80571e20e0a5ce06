import mlx.core as mx
import pytest
import torch
from support.kernels import DTYPES, assert_close, assert_like_torch, random

from mlxgpt import metal

F32, F16, BF16 = DTYPES
UNITS = {
    metal.SILU: torch.nn.functional.silu,
    metal.GELU_TANH: lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}


@pytest.mark.parametrize("unit", UNITS, ids=["silu", "gelu_tanh"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((2,), F32), ((3, 5, 246), F16), ((70, 96), BF16)], ids=str
)
def test_gate(either, unit, shape, dtype):
    def theirs(x):
        gates, values = x.chunk(2, -1)
        return UNITS[unit](gates) * values

    tolerance = 4e-3 if dtype == F16 and either == "builtin" else None  # It rounds at every op.
    x = 2 * random(*shape, dtype=dtype)
    assert_like_torch(lambda x: metal.gate(x, unit), theirs, x, tolerance=tolerance)


@pytest.mark.parametrize("unit", UNITS, ids=["silu", "gelu_tanh"])
def test_extreme_gates_are_shut_or_open(custom, unit):
    x = mx.array([[-6e4, 1], [0, 1], [6e4, 1]], F32)
    (y,), (dx,) = mx.vjp(lambda x: metal.gate(x, unit), [x], [mx.ones((3, 1))])
    assert y.tolist() == [[0], [0], [6e4]]
    assert_close(dx[:, 0], mx.array([0, 0.5, 1]), 1e-6)


def test_an_odd_width_is_refused():
    with pytest.raises(ValueError, match="an even width"):
        metal.gate(mx.ones((2, 5)), metal.SILU)
