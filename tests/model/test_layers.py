"""What holds for every kind of layer. The families are compared with transformers elsewhere."""

import mlx.core as mx
import numpy as np
import pytest
from support.infer import SHAPES, TOLERANCE, random_ids, tiny_network

from mlxgpt.architecture import Architecture
from mlxgpt.model.lora import Adapters, new_adapter
from mlxgpt.model.network import TrainingMode, flattened
from mlxgpt.model.projections import projections, select_projections
from mlxgpt.model.quantize import dequantize, quantize

LENGTHS = [9, 1, 2, 30, 6]  # Alone, each is too short for the experts to sort their choices.
EXAMPLES = [random_ids(length, seed) for seed, length in enumerate(LENGTHS)]
PACKED = mx.array([np.concatenate(EXAMPLES).tolist()])
DOCUMENTS = mx.array([np.repeat(np.arange(len(LENGTHS)), LENGTHS).tolist()])

every_shape = pytest.mark.parametrize("shape", SHAPES)


def loss_and_gradients(network, is_packed):
    def loss(weights):
        network.update(weights)
        if is_packed:
            return mx.sin(network.head(network(PACKED, documents=DOCUMENTS))).sum()
        return sum(mx.sin(network.head(network(mx.array([ids])))).sum() for ids in EXAMPLES)

    weights = network.trainable_parameters()
    value, gradients = mx.value_and_grad(loss)(weights)
    network.update(weights)
    return {"loss": value, **flattened(gradients)}


def assert_alike(found, wanted):
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        error = mx.abs(found[name] - tensor).max()
        assert error <= 20 * TOLERANCE * mx.abs(tensor).max() + 2 * TOLERANCE, name


@every_shape
@pytest.mark.parametrize("spared", [None, 0, 1])
def test_packed_training_gives_the_gradients_of_examples_taken_alone(shape, spared):
    network = tiny_network(shape)
    wanted = loss_and_gradients(network, is_packed=False)  # By MLX's own derivatives.
    network.train()
    if spared is not None:
        network.training_mode = TrainingMode(recomputed_blocks=len(network.blocks) - spared)
    assert_alike(loss_and_gradients(network, is_packed=True), wanted)
    idle = [name for name, gradient in wanted.items() if not gradient.any()]
    assert all(name.endswith("choice_bias") for name in idle)


@every_shape
def test_lora_on_quantized_matrices_learns_as_on_their_values(shape):
    def gradients(stays_quantized):
        network = tiny_network(shape)
        quantize(network, 8)
        if not stays_quantized:
            dequantize(network)
        network.freeze()
        adapters = Adapters(network)
        adapters.add("new", new_adapter(select_projections(network, ()), rank=2, alpha=4))
        adapters.attach("new", trainable=True)
        return loss_and_gradients(network.train(), is_packed=True)

    assert_alike(gradients(stays_quantized=True), gradients(stays_quantized=False))


def test_routers_are_neither_adapted_nor_quantized():
    network = tiny_network("delta")
    names = {target.name for target in select_projections(network, ())}
    left_out = {name for name in projections(network) if name.startswith("blocks.")} - names
    gates = {"mlp.router", "mlp.shared_expert_gate", "attention.in_a", "attention.in_b"}
    assert left_out == {f"blocks.0.{name}" for name in gates}
    assert {"blocks.0.mlp.experts.gate_up", "blocks.0.mlp.experts.down"} <= names
    quantize(network, 4)
    mixture = network.blocks[0].mlp
    assert "scales" in mixture.experts.up and "scales" not in mixture.router


@every_shape
def test_the_architecture_counts_the_matrices_that_the_network_has(shape):
    network = tiny_network(shape)
    weights = flattened(network.parameters())
    matrices = [
        weight
        for name, weight in weights.items()
        if weight.ndim > 1 and name.endswith(".weight") and ".conv." not in name
    ]
    assert network.architecture.parameters == pytest.approx(sum(x.size for x in matrices), abs=32)


def test_idle_experts_do_not_count_as_active():
    shape = tiny_network("sinks").architecture
    idle, table = 2 * 3 * (3 * 16 * 32), shape.vocab_size * 32
    assert shape.active_parameters == shape.parameters - idle - table


def test_a_layer_cannot_use_keys_of_another_form():
    fields = tiny_network("shared keys").architecture.model_dump()
    fields["layer_specs"][2]["mixer"]["kv_from"] = 1
    with pytest.raises(ValueError, match="layer 2 cannot use the keys of layer 1"):
        Architecture.model_validate(fields)
