"""Tiny networks, adapters that change something, and examples to tune on."""

import csv
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlxgpt import machine
from mlxgpt.architecture import Architecture, Rope
from mlxgpt.data.packing import Encoded
from mlxgpt.model.gpt import GPT
from mlxgpt.model.lora import new_adapter
from mlxgpt.model.projections import select_projections

TOLERANCE = 2e-2 if machine.backend() == "cuda" else 2e-4  # CUDA's float32 products are TF32.
TINY = Architecture(
    family="llama",
    vocab_size=320,
    context=256,
    layers=2,
    width=64,
    heads=4,
    kv_heads=2,
    head_dim=16,
    mlp_width=128,
    tied=True,
    rope=Rope(dims=16),
)
FACTS = {
    "cat?": "mew",
    "dog?": "woof",
    "cow?": "moo",
    "owl?": "hoo",
    "bee?": "buzz",
    "pig?": "oink",
}


def tiny_network(**changes):
    mx.random.seed(0)
    return GPT(TINY.model_copy(update=changes))


def random_adapter(network, targets=(), rank=3, alpha=5.0, seed=1, size=0.1):
    adapter = new_adapter(select_projections(network, targets), rank, alpha, seed)
    draw = np.random.default_rng(seed).normal
    factors = {
        name: (a, mx.array(draw(0, size, b.shape), mx.float32))
        for name, (a, b) in adapter.factors.items()
    }
    return replace(adapter, factors=factors)


def logits_of(network, ids=(5, 9, 200, 31, 7, 7, 120)):
    return np.array(network.head(network(mx.array([list(ids)])))[0].astype(mx.float32))


def random_examples(lengths, seed=0):
    """The second half of each is scored."""
    rng = np.random.default_rng(seed)
    examples = []
    for length in lengths:
        tokens = rng.integers(3, 320, length + 1).astype(np.int32)
        targets = tokens[1:].copy()
        targets[: length // 2] = -1
        examples.append(Encoded(tokens[:-1], targets))
    return examples


def write_pairs(path, pairs):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("prompt", "completion"), *dict(pairs).items()])
    return path


def assert_close(actual, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(np.array(actual), np.array(expected), rtol=0, atol=tolerance)
