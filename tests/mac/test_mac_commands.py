"""Each command by its Metal route: bfloat16, our kernels after their check, and MLX's rules."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from support.finetune import FACTS, TINY, write_pairs
from support.mac import describe_mac
from support.server import QUESTION, running
from support.store import edit_tensors
from support.training import flags, made_up_text

import mlxgpt
from mlxgpt import metal
from mlxgpt.architecture import Rope
from mlxgpt.bench.models import write_random_model

SHAPE = TINY.model_copy(update={"layers": 1, "heads": 2, "kv_heads": 1})


@pytest.fixture
def base(workdir):
    return write_random_model(workdir / "base", SHAPE)


def succeeded(result):
    assert result.status == 0 and "in its place" not in result.stderr, result.stderr
    return result


@pytest.mark.parametrize("context", [4, 16])
def test_train_then_read_the_model(mac, cli, context):
    Path("text.txt").write_text(made_up_text(200))
    size = flags(width=64, heads=1, context=context, batch_size=2, steps=2, dropout=0.1)
    report = succeeded(cli("train", "text.txt", "--out", "run", "--json", *size)).json
    assert report["kernels"]["split_qkv"] == "metal" and 4 < report["val_loss"] < 7
    sampling = ("--max-tokens", 3, "--top-k", 5, "--top-p", 0.9)
    assert succeeded(cli("generate", "run", "the", "--json", *sampling)).json["finish_reason"]
    assert len(succeeded(cli("inspect", "run", "the", "--json")).json["tokens"]) == 3
    loss = succeeded(cli("eval", "run", "text.txt", "--json")).json["loss"]
    assert loss == pytest.approx(report["val_loss"], abs=0.3)


def test_finetune_in_four_bits_then_chat_and_export(mac, cli, base):
    write_pairs(Path("facts.csv"), FACTS)
    tuning = ("--out", "run", "--bits", 4, "--steps", 2, "--batch-size", 3, "--json")
    report = succeeded(cli("finetune", base, "facts.csv", *tuning)).json
    assert "metal" in report["kernels"]["attention"]  # The examples were packed.
    chat = succeeded(cli("chat", "run", "--max-tokens", 2, "--json", stdin="Hi\nAnd?\n"))
    assert len(chat.stdout.splitlines()) == 2
    assert mlxgpt.export("run", format="mlx", bits=8).comparison.divergence < 0.01


def test_serve(mac, base):
    with running(lambda: mlxgpt.load(base)) as server:
        options = {"model": "base", "max_tokens": 3, "n": 3, "logprobs": True, "top_logprobs": 2}
        reply = server.client.chat.completions.create(messages=QUESTION, **options)
        vectors = server.client.embeddings.create(model="base", input=["a", "b c"]).data
    assert len(reply.choices) == 3 and len(vectors) == 2
    assert metal.kernels_used()["split_qkv"] == "metal"


def test_float16_weights_stay_float16_and_give_the_same_answers(mac, base):
    edit_tensors(base, lambda xs: {name: x.astype(mx.float16) for name, x in xs.items()})
    model, exact = mlxgpt.load(base), mlxgpt.load(base, dtype="float32")
    assert model.bundle.network.embedding.weight.dtype == mx.float16
    np.testing.assert_allclose(model.logits([5, 9, 200]), exact.logits([5, 9, 200]), atol=5e-3)


def test_a_quantized_cache_is_read_by_our_kernel(mac, workdir):
    wide = SHAPE.model_copy(update={"head_dim": 64, "rope": Rope(dims=64)})
    write_random_model(workdir / "wide", wide)

    def logprobs(**options):
        model = mlxgpt.load(workdir / "wide", dtype="float32", **options)
        *tokens, _ = model.events([5, 9, 200], max_tokens=3, temperature=0, top_logprobs=0)
        return [token.logprob for token in tokens]

    found = logprobs(kv_bits=8)
    assert {metal.kernels_used()[name] for name in ("quantize_kv", "cached_attention")} == {"metal"}
    assert found == pytest.approx(logprobs(kernels="builtin"), abs=0.02)


@pytest.mark.parametrize("bits", [4, 8])
def test_decoding_multiplies_quantized_matrices_with_our_kernel(mac, base, bits):
    def logprobs(kernels):
        model = mlxgpt.load(base, dtype="float32", bits=bits, kernels=kernels)
        *tokens, _ = model.events([5], max_tokens=3, temperature=0, top_logprobs=0)
        return [token.logprob for token in tokens]

    found = logprobs("auto")
    assert metal.kernels_used()["quantized_product"] == "metal"
    assert "gate" not in metal.kernels_used()
    assert found == pytest.approx(logprobs("builtin"), abs=1e-3)


@pytest.mark.parametrize(
    ("chip", "gain", "dtype"),
    [("M2 Max", 1, mx.float16), ("M1", 1e6, mx.bfloat16), ("M3", 1, mx.bfloat16)],
)
def test_m1_and_m2_generate_in_float16_unless_it_might_overflow(
    mac, monkeypatch, base, chip, gain, dtype
):
    describe_mac(monkeypatch, chip=chip)
    edit_tensors(base, lambda xs: {k: x * gain if "embed" in k else x for k, x in xs.items()})
    model, exact = mlxgpt.load(base), mlxgpt.load(base, dtype="float32")
    assert model.bundle.network.embedding.weight.dtype == dtype
    found, wanted = model.logits([5, 9, 200]), exact.logits([5, 9, 200])
    np.testing.assert_allclose(found, wanted, atol=0.02 * np.abs(wanted).max())
