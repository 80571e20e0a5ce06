"""Adapters pass both ways between mlxgpt and the real mlx-lm and peft."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map
from support.finetune import random_adapter
from support.store import (
    CONFIGS,
    IDS,
    assert_close,
    edit_json,
    edit_tensors,
    our_logits,
    reference_model,
    save_model,
    torch_logits,
)

from mlxgpt.errors import InputError
from mlxgpt.model.lora import Adapters
from mlxgpt.store.adapters import load_adapter, save_adapter
from mlxgpt.store.open import open_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
CASES = [("llama", ("*",)), ("qwen2", ("*",)), ("qwen3", ("q", "v")), ("gpt2", ()), ("phi3", ())]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")

    def folder(family):
        if not (root / family).exists():
            save_model(family, root / family)
            edit_json(root / family / "config.json", **CONFIGS[family])  # As mlx-lm reads it.
            if family == "gpt2":
                edit_json(root / family / "config.json", n_ctx=256)
                edit_tensors(
                    root / family,
                    lambda tensors: {k.removeprefix("transformer."): v for k, v in tensors.items()},
                )
        return root / family

    return folder


def opened(folder, adapter=None):
    return open_model(folder, dtype="float32", adapter=adapter)


def write_ours(base_folder, targets, folder, style):
    bundle = opened(base_folder)
    plain = our_logits(bundle)
    Adapters(bundle.network).add("ours", random_adapter(bundle.network, targets))
    Adapters(bundle.network).attach("ours")
    save_adapter(bundle, folder, style)
    assert np.abs(our_logits(bundle) - plain).max() > 0.3
    return our_logits(bundle)


def write_with_peft(family, folder, **options):
    import peft
    import torch

    config = peft.LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(reference_model(family), config).eval()
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.normal_(0, 0.1, generator=generator)
    model.save_pretrained(folder)
    return torch_logits(model)


@pytest.mark.parametrize(("family", "targets"), CASES)
def test_mlx_lm_loads_our_adapter(base, tmp_path, family, targets):
    from mlx_lm.utils import load_adapters, load_model

    ours = write_ours(base(family), targets, tmp_path / "a", "mlx")
    model = load_adapters(load_model(base(family))[0], str(tmp_path / "a"))
    assert_close(np.array(model(mx.array([IDS]))[0]), ours)
    assert_close(our_logits(opened(tmp_path / "a")), ours)


@pytest.mark.parametrize(("family", "targets"), CASES)
def test_peft_loads_our_adapter(base, tmp_path, family, targets):
    from peft import PeftModel

    ours = write_ours(base(family), targets, tmp_path / "a", "peft")
    model = PeftModel.from_pretrained(reference_model(family), tmp_path / "a")
    assert_close(torch_logits(model), ours)
    assert_close(our_logits(opened(tmp_path / "a")), ours)


@pytest.mark.parametrize(
    ("family", "keys"),
    [("qwen2", None), ("gpt2", None), ("llama", ["self_attn.v_proj", "model.embed_tokens"])],
)
def test_we_load_mlx_lms_adapter(base, tmp_path, family, keys):
    from mlx_lm.tuner.utils import linear_to_lora_layers
    from mlx_lm.utils import load_model

    model = load_model(base(family))[0].freeze()
    options = {"rank": 4, "scale": 2.5, "dropout": 0.0} | ({"keys": keys} if keys else {})
    linear_to_lora_layers(model, 1, options)
    mx.random.seed(0)
    model.update(tree_map(lambda w: 0.1 * mx.random.normal(w.shape), model.trainable_parameters()))
    tensors = dict(tree_flatten(model.trainable_parameters()))
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), tensors)
    config = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": options}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert_close(our_logits(opened(base(family), tmp_path)), np.array(model(mx.array([IDS]))[0]))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("qwen2", {"target_modules": ["k_proj", "embed_tokens", "lm_head"], "use_rslora": True}),
    ],
)
def test_we_load_pefts_adapter(base, tmp_path, family, options):
    expected = write_with_peft(family, tmp_path, **options)
    assert_close(our_logits(opened(base(family), tmp_path)), expected)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"modules_to_save": ["input_layernorm"]}, "input_layernorm"),
        ({"target_modules": ["embed_tokens"]}, "embedding and the head differently"),
    ],
)
def test_peft_variants_that_change_the_maths_are_refused(base, tmp_path, options, words):
    write_with_peft("llama", tmp_path, **options)
    with pytest.raises(InputError, match=words):
        opened(base("llama"), tmp_path)


def test_an_adapter_is_refused_on_another_base_of_the_same_shape(base, tmp_path):
    write_ours(base("qwen2"), (), tmp_path / "a", "mlx")
    with pytest.raises(InputError, match="trained on other weights"):
        opened(base("llama"), tmp_path / "a")


def test_a_newer_or_damaged_adapter_is_refused(base, tmp_path):
    write_ours(base("llama"), (), tmp_path / "a", "mlx")
    file = tmp_path / "a" / "adapters.safetensors"
    whole = file.read_bytes()
    file.write_bytes(whole.replace(b'"mlxgpt_format":"1"', b'"mlxgpt_format":"2"'))
    with pytest.raises(InputError, match="newer mlxgpt"):
        opened(tmp_path / "a")
    file.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match="cut short"):
        opened(tmp_path / "a")
    file.write_bytes(whole)
    edit_json(tmp_path / "a" / "adapter_config.json", lora_parameters={"rank": "3"})
    with pytest.raises(InputError, match="no usable rank"):
        opened(tmp_path / "a")


def test_folders_of_one_name_load_side_by_side(base, tmp_path):
    first = write_ours(base("llama"), ("q",), tmp_path / "x" / "adapters", "mlx")
    write_ours(base("llama"), ("down",), tmp_path / "y" / "adapters", "peft")
    bundle = opened(base("llama"))
    names = [load_adapter(bundle, tmp_path / parent / "adapters") for parent in "xy"]
    assert names == ["adapters", "adapters-2"]
    Adapters(bundle.network).attach("adapters")
    assert_close(our_logits(bundle), first)


def test_an_adapter_stored_in_format_1_still_opens():
    stored = Path(__file__).with_name("stored")
    logits = our_logits(opened(stored / "base", stored / "adapter-1"), [5, 9, 200])
    assert_close(logits[-1, :4], [0.0174, 1.0381, 0.5569, -0.0662])  # As mlx-lm gives them.
