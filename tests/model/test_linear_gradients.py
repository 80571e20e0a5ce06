"""Our layers' gradients are MLX's, in a layout and a precision that suit the optimizer."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.kernels import assert_close, random

from mlxgpt.bench.dispatches import count_dispatches
from mlxgpt.model.linear import Embedding, Linear
from mlxgpt.training.weights import Stack, unstacked


def gradients(layer, x):
    def loss(weights, x):
        layer.update(weights)
        return mx.sin(layer(x)).sum()

    by_weights, by_x = mx.grad(loss, (0, 1))(layer.parameters(), x)
    return {**by_weights, "x": by_x}


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("lead", [(), (4,), (2, 3)], ids=str)
def test_linear(bias, lead):
    ours, theirs, x = Linear(5, 7, bias), nn.Linear(5, 7, bias), random(*lead, 5)
    theirs.update(ours.parameters())
    found = gradients(ours, x)
    for name, wanted in gradients(theirs, x).items():
        assert_close(found[name], wanted, 4e-3, name)
    assert np.asarray(found["weight"]).flags.c_contiguous


def test_a_common_token_gets_all_of_its_gradient():
    layer, ids = Embedding(3, 4), mx.array([[1] * 1024 + [2]])
    layer.set_dtype(mx.bfloat16)
    _, found = nn.value_and_grad(layer, lambda: layer(ids).sum())()
    assert found["weight"].tolist() == [[0] * 4, [1024] * 4, [1] * 4]


def test_a_tall_stack_gets_its_gradient_in_one_piece():
    stack = Stack("matrix", (2, 3), tuple(map(str, range(24))))
    parts = [random(2, 3, seed=n) for n in range(24)]
    mx.eval(parts)
    _, (found,) = mx.vjp(lambda x: [*unstacked(stack, x).values()], [random(24, 2, 3)], parts)
    assert count_dispatches(found) == 1
    assert mx.array_equal(found, mx.stack(parts))
