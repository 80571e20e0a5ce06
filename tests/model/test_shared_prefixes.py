"""A row whose examples share prefixes trains as those examples do alone."""

import mlx.core as mx
import pytest
from support.infer import SHAPES, TOLERANCE, random_ids, tiny_network
from support.trees import examples_in, nested_parents, random_parents, tree_of

from mlxgpt.metal import MOST_OPEN_FORKS
from mlxgpt.model.network import TrainingMode, flattened


def assert_trains_as_unshared(network, parents):
    ids, examples = mx.array([random_ids(len(parents))]), examples_in(parents)
    uses = mx.array([sum(token in tokens for tokens in examples) for token in range(len(parents))])

    def score(ids, **options):
        return mx.sin(network.head(network(ids, **options))).sum(axis=(0, 2))

    def gradients(loss):
        weights = network.trainable_parameters()
        value, found = mx.value_and_grad(lambda w: network.update(w) and loss())(weights)
        network.update(weights)
        return {"loss": value, **flattened(found)}

    wanted = gradients(lambda: sum(score(ids[:, mx.array(tokens)]).sum() for tokens in examples))
    found = gradients(lambda: (score(ids, tree=tree_of([parents])) * uses).sum())
    for name, tensor in wanted.items():
        error = mx.abs(found[name] - tensor).max()
        assert error <= 20 * TOLERANCE * mx.abs(tensor).max() + 2 * TOLERANCE, name


@pytest.mark.parametrize("shape", SHAPES)
def test_every_kind_of_layer(shape):
    assert_trains_as_unshared(tiny_network(shape).train(), random_parents(70, seed=1, jumps=0.15))


@pytest.mark.parametrize("shape", ["delta", "conv"])
def test_nested_forks_with_checkpointing(shape):
    network = tiny_network(shape).train()
    network.training_mode = TrainingMode(recomputed_blocks=len(network.blocks))
    assert_trains_as_unshared(network, nested_parents(MOST_OPEN_FORKS, stretch=8))


def test_the_delta_rule_keeps_far_less_than_a_state_for_each_token():
    delta = SHAPES["delta"]["layer_specs"][0]
    mixer = delta.mixer.model_copy(update={"key_dim": 128, "value_dim": 128})
    network = tiny_network(layers=1, layer_specs=[delta.model_copy(update={"mixer": mixer})])
    ids, weights = mx.array([random_ids(1024)]), network.train().trainable_parameters()
    mx.eval(weights)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(mx.grad(lambda w: network.update(w)(ids).sum())(weights))
    states = ids.size * network.new_cache().arrays[1].nbytes
    assert mx.get_peak_memory() - before < states / 2
