"""Families that only mlx-lm implements: recurrent, with capped logits, with experts."""

import json
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support.finetune import (
    FACTS,
    FOREIGN,
    assert_close,
    logits_of,
    random_adapter,
    random_examples,
    write_foreign_model,
    write_pairs,
)

import mlxgpt
from mlxgpt.data.tokens.packing import ExampleBatches
from mlxgpt.errors import InputError
from mlxgpt.model.lora import Adapters
from mlxgpt.model.network import TrainingMode
from mlxgpt.model.trainable import prepare_tuning
from mlxgpt.settings.finetune import FinetuneSettings
from mlxgpt.store.adapters import save_adapter
from mlxgpt.store.open import open_model
from mlxgpt.training.job import completed
from mlxgpt.training.memory import plan_memory

IDS = [5, 9, 200, 31, 7, 7, 120]


@pytest.fixture(params=FOREIGN)
def pair(request, tmp_path):
    """Our bundle, and mlx-lm's model with the same weights."""
    theirs = write_foreign_model(tmp_path / "model", request.param)
    return open_model(tmp_path / "model", dtype="float32"), theirs


def attach(network, targets=(), **options):
    Adapters(network).add("one", random_adapter(network.freeze(), targets))
    Adapters(network).attach("one", **options)


def test_logits_are_mlx_lms_also_when_the_head_sees_a_few_positions(pair):
    network, expected = pair[0].network, pair[1](mx.array([IDS]))[0]
    assert_close(logits_of(network, IDS), expected)
    assert_close(network.head(network(mx.array([IDS]))[0, 2:4]), expected[2:4])


def test_cached_generation_is_greedy_decoding(pair, tmp_path):
    model = mlxgpt.load(tmp_path / "model", dtype="float32")
    ids = model.tokenizer.encode("a cat")
    produced = model.complete("a cat", raw=True, max_tokens=6, temperature=0).token_ids
    logits = np.array(pair[1](mx.array([ids + produced]))[0, len(ids) - 1 : -1])
    assert len(produced) == 6
    assert_close(logits[np.arange(6), produced], logits.max(-1))


def test_examples_in_a_batch_never_see_each_other(pair):
    network, theirs = pair[0].network, pair[1]
    examples = random_examples([9, 20, 3])
    batch = ExampleBatches(examples, [], batch_tokens=96, row_tokens=None, seed=0).train(0)
    logits = network.head(network(mx.array(batch.inputs)))
    for example in examples:
        row = list(batch.lengths).index(len(example))
        assert_close(logits[row, : len(example)], theirs(mx.array(example.inputs)[None])[0])
    assert not network.packs
    with pytest.raises(InputError, match="packed"):
        network(mx.array(batch.inputs), documents=mx.array(batch.inputs))


def test_mlx_lm_loads_an_adapter_made_here(pair, tmp_path):
    from mlx_lm.utils import load_adapters

    bundle, theirs = pair
    base = logits_of(bundle.network, IDS)
    attach(bundle.network, ("*",))
    ours = logits_of(bundle.network, IDS)
    save_adapter(bundle, tmp_path / "adapter", "mlx")
    assert np.abs(ours - base).max() > 0.1
    assert_close(load_adapters(theirs, str(tmp_path / "adapter"))(mx.array([IDS]))[0], ours)
    assert_close(logits_of(open_model(tmp_path / "adapter", dtype="float32").network, IDS), ours)


def test_checkpointing_keeps_the_gradients(pair):
    network = pair[0].network
    attach(network, trainable=True)
    network.train()

    def gradient():
        loss = nn.value_and_grad(network, lambda: network.head(network(mx.array([IDS]))).var())
        return np.concatenate([np.ravel(g) for _, g in tree_flatten(loss()[1])])

    plain = gradient()
    network.training_mode = TrainingMode(recomputed_blocks=len(network.blocks) - 1)
    assert_close(gradient() / np.abs(plain).max(), plain / np.abs(plain).max())


def test_without_mlx_lm_the_message_names_the_extra(tmp_path, monkeypatch):
    write_foreign_model(tmp_path, "mamba")
    monkeypatch.setitem(sys.modules, "mlx_lm.utils", None)
    with pytest.raises(InputError, match=r"mamba.*pip install .*mlx-lm"):
        open_model(tmp_path)


@pytest.mark.parametrize("option", ["dropout", "attention_dropout", "layer_drop"])
def test_an_option_that_would_be_ignored_is_refused_before_any_folder(option, workdir):
    write_foreign_model(workdir / "model", "gemma2")
    with pytest.raises(InputError, match=f"{option.replace('_', '-')}.* not work on gemma2"):
        mlxgpt.finetune("model", write_pairs(workdir / "a.csv", FACTS), out="run", **{option: 0.1})
    assert not (workdir / "run").exists()


def test_shards_may_have_any_name(tmp_path):
    expected = write_foreign_model(tmp_path, "gemma2")(mx.array([IDS]))[0]
    shard = (tmp_path / "model.safetensors").rename(tmp_path / "weights-1.safetensors")
    index = {"weight_map": dict.fromkeys(mx.load(str(shard)), shard.name)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_close(logits_of(open_model(tmp_path, dtype="float32").network, IDS), expected)


def test_the_plan_is_honest_about_a_model_that_loops_over_tokens(tmp_path, monkeypatch):
    monkeypatch.setitem(FOREIGN, "mamba", FOREIGN["mamba"] | {"state_size": 128})
    settings = completed(FinetuneSettings(rank=2, alpha=2, batch_size=1, steps=1), 1)
    plans = {}
    for kind in ("gemma2", "mamba"):
        write_foreign_model(tmp_path / kind, kind)
        network = open_model(tmp_path / kind, dtype="float32").network
        prepare_tuning(network, settings)
        plans[kind] = plan_memory(network, settings, (1, 128))
    assert not plans["gemma2"].notes and "one token at a time" in plans["mamba"].notes[0]
    mx.eval(network.train().parameters())
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(nn.value_and_grad(network, lambda: network(mx.zeros((1, 128), mx.int32)).sum())())
    assert 0.3 < (mx.get_peak_memory() - before) / plans["mamba"].working_bytes < 1.1
