"""Our layers' gradients are MLX's, in a layout and a precision that suit the optimizer."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.finetune import random_adapter, tiny_network, write_foreign_model
from support.kernels import assert_close, random

from mlxgpt.bench.dispatches import count_dispatches
from mlxgpt.model.linear import Embedding, ExpertBank, Linear, full_matrix
from mlxgpt.model.lora import Adapters
from mlxgpt.model.quantize import dequantize, quantize
from mlxgpt.store.open import open_model
from mlxgpt.training.stacks import Stack, unstacked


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


@pytest.mark.parametrize("change", ["merge", "dequantize", "merge into quantized"])
def test_our_layers_stay_ours(change):
    network = tiny_network()
    classes = {path: type(layer) for path, layer in network.named_modules()}
    if change != "merge":
        quantize(network, 8)
    if change == "dequantize":
        dequantize(network)
    else:
        Adapters(network).add("one", random_adapter(network, ("*",)))
        Adapters(network).merge("one")
    assert {path: type(layer) for path, layer in network.named_modules()} == classes


@pytest.mark.parametrize("adapted", [False, True])
def test_a_foreign_embedding_adds_its_gradient_up_in_float32(tmp_path, adapted):
    write_foreign_model(tmp_path, "mamba")
    network = open_model(tmp_path, dtype="bfloat16").network
    if adapted:
        adapter = random_adapter(network.freeze(), ("embeddings",), rank=1, alpha=1.0)
        factors = {
            name: one._replace(a=mx.ones_like(one.a)) for name, one in adapter.factors.items()
        }
        Adapters(network).add("one", replace(adapter, factors=factors))
        Adapters(network).attach("one", trainable=True)
    table = network.train().model.backbone.embeddings
    _, gradients = nn.value_and_grad(table, lambda: table(mx.zeros(1024, mx.int32))[:, 0].sum())()
    assert gradients["lora_b" if adapted else "weight"][0, 0] == 1024


def test_quantized_layers_never_stand_expanded_together():
    network = tiny_network(layers=16, width=256, mlp_width=1024, heads=1, kv_heads=1)
    expanded = 4 * network.architecture.block_parameters
    quantize(network, 4)
    network.freeze().blocks[0].attention_norm.unfreeze()
    mx.eval(network.train().parameters())
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(nn.value_and_grad(network, lambda: network(mx.array([[5] * 8])).sum())())
    assert mx.get_peak_memory() - before < expanded / 3


def test_experts_are_expanded_only_for_enough_rows_each():
    bank = ExpertBank(64, 64, 256, bias=False)
    bank.weight = mx.random.normal(bank.weight.shape, key=mx.random.key(0))
    quantized = bank.to_quantized(64, 4).eval()
    bank.weight = full_matrix(quantized)

    def expands(rows):
        x = mx.random.normal((rows, 1, 64), key=mx.random.key(1))
        experts = mx.arange(rows) * 64 // rows
        mx.eval(wanted := bank(x, experts, sorted_indices=True))
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        mx.eval(found := quantized(x, experts, sorted_indices=True))
        taken = mx.get_peak_memory() - before
        assert mx.allclose(found, wanted, atol=2e-2)
        return taken >= bank.weight.nbytes

    assert not expands(128) and expands(1024)
