from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.finetune import TINY
from support.infer import SHAPES, TOLERANCE, bundle_of, random_ids, tiny_network

import mlxgpt
from mlxgpt.architecture import Layer, Rope
from mlxgpt.bench.models import write_random_model
from mlxgpt.infer.api import Model
from mlxgpt.infer.likelihoods import continuation, log_likelihoods
from mlxgpt.infer.runner import runner_for
from mlxgpt.model.cache import KeyValueCache

WIDE = {"head_dim": 64, "rope": Rope(dims=64)}
NARROW = {"head_dim": 8, "rope": Rope(dims=8)}
PROMPTS = [[5, 9, 20] * 90, [7, 8, 9, 10, 11, 7, 8], [31]]


def logprobs(model):
    """Of each answer's tokens, in a batch of uneven rows and then alone, with a reused prefix."""
    options = {"max_tokens": 6, "temperature": 0, "top_logprobs": 0}
    together = [one.token_ids for one in model.complete_batch(PROMPTS, **options)]
    *tokens, _ = model.events(PROMPTS[0] + [7, 8], **options)
    return together, [token.logprob for token in tokens]


@pytest.mark.parametrize(("bits", "group"), [(8, 64), (4, 32)])
def test_it_acts_as_a_plain_cache_of_rounded_keys_and_values(bits, group):
    bundle = bundle_of(tiny_network(**WIDE))
    together, found = logprobs(Model(bundle, kv_bits=bits))
    assert found != logprobs(Model(bundle))[1]

    def store_rounded(cache, k, v, step, store=KeyValueCache.store):
        rounded = (mx.dequantize(*mx.quantize(x, group, bits), group, bits) for x in (k, v))
        store(cache, *rounded, step)

    with mock.patch.object(KeyValueCache, "store", store_rounded):
        wanted_together, wanted = logprobs(Model(bundle))
    assert together == wanted_together
    np.testing.assert_allclose(found, wanted, atol=TOLERANCE)


def decoded_losses(network, bits, ids):
    """Of each token but the first, read one at a time through the cache."""
    cache = (runner := runner_for(network, bits)).new_cache()
    logits = mx.concatenate([runner.logits(cache, mx.array([[token]]))[0] for token in ids[:-1]])
    return np.array(nn.losses.cross_entropy(logits, mx.array(ids[1:])))


def widened(shape):
    layers = [
        Layer(mixer=layer.mixer.model_copy(update=WIDE), mlp=layer.mlp)
        for layer in SHAPES[shape].get("layer_specs", ())
    ]
    return tiny_network(shape, **WIDE, **({"layer_specs": layers} if layers else {}))


@pytest.mark.parametrize("shape", ["llama", "gemma", "shared keys"])
def test_losses_and_likelihoods_are_those_of_decoding_with_the_cache(shape):
    network, ids = widened(shape), random_ids(48)
    model, wanted = Model(bundle_of(network), kv_bits=4), decoded_losses(network, 4, ids)
    # The median, since a key on the edge between two codes may round either way.
    assert np.median(abs(model.losses(ids[:-1], ids[1:]) - wanted)) < TOLERANCE
    assert np.median(abs(Model(bundle_of(network)).losses(ids[:-1], ids[1:]) - wanted)) > 0.01

    texts = [ids[:40] + random_ids(4, seed) for seed in (1, 2, 3)]  # They share a row.
    found = log_likelihoods(model.engine.runner().network, [continuation(one, 4) for one in texts])
    wanted = [-decoded_losses(network, 4, one)[-4:].sum() for one in texts]
    assert np.median(abs(np.array(found)[:, 0] - wanted)) < 10 * TOLERANCE


def test_eval_follows_the_cache_and_embeddings_do_not(tmp_path):
    bundle, text = bundle_of(tiny_network(**WIDE)), "a plain text that is long enough to round"
    (data := tmp_path / "text.txt").write_text(text)
    model, plain, tokenizer = Model(bundle, kv_bits=4), Model(bundle), bundle.tokenizer
    result = model.evaluate(data, against=plain)
    ids = [*tokenizer.start_ids, *tokenizer.encode(text), tokenizer.end_id][: result.tokens + 1]
    wanted = [decoded_losses(bundle.network, bits, ids).mean() for bits in (4, None)]
    assert [result.loss, result.against.loss] == pytest.approx(wanted, abs=10 * TOLERANCE)
    assert result.loss != result.against.loss
    np.testing.assert_array_equal(model.embed([text]), plain.embed([text]))


def test_only_layers_that_grow_are_quantized_and_the_budget_knows():
    network = tiny_network(**SHAPES["gemma"], **WIDE)
    cache = (runner := runner_for(network, 8)).new_cache()
    runner.read(cache, PROMPTS[0])
    assert [layer.arrays[0].dtype for layer in cache.layers] == [mx.float32, mx.uint32]
    assert cache.layers[1].bytes_for(512) == sum(x.nbytes for x in cache.layers[1].arrays)
    assert cache.bytes_for(100_000) < 0.3 * runner_for(network).new_cache().bytes_for(100_000)


@pytest.mark.parametrize(("bits", "cause"), [(8, "multiple of 32.* is 8"), (3, "4 or 8, not 3")])
def test_what_cannot_be_quantized_is_refused_at_loading(tmp_path, bits, cause):
    write_random_model(tmp_path / "model", TINY.model_copy(update=NARROW))
    with pytest.raises(mlxgpt.InputError, match=cause):
        mlxgpt.load(tmp_path / "model", kv_bits=bits)
