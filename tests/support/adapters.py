"""Adapters in the real PEFT and mlx-lm, to compare ours with."""

import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map
from support.finetune import random_adapter
from support.store import IDS, TOLERANCE, assert_close, our_logits, torch_logits

from mlxgpt.model.lora import Adapters
from mlxgpt.model.network import TrainingMode
from mlxgpt.store.adapters import save_adapter
from mlxgpt.store.open import open_model


def opened(folder, adapter=None):
    return open_model(folder, dtype="float32", adapter=adapter)


def write_ours(base, targets, folder, style, changes=True, **options):
    """Saves a random adapter, and returns its logits."""
    bundle = opened(base)
    plain = our_logits(bundle)
    Adapters(bundle.network).add("ours", random_adapter(bundle.network, targets, **options))
    Adapters(bundle.network).attach("ours")
    save_adapter(bundle, folder, style)
    assert (np.abs(our_logits(bundle) - plain).max() > 0.3) == changes
    return our_logits(bundle)


def write_with_peft(model, folder, **options):
    import peft
    import torch

    config = peft.LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(model, config).eval()
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight += 0.1 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    return torch_logits(model)


def write_with_mlx_lm(base, folder, keys=None, method="lora", layers=0):
    """On every block, unless `layers` says how many."""
    from mlx_lm.tuner.utils import linear_to_lora_layers
    from mlx_lm.utils import load_model

    model = load_model(base)[0].freeze()
    options = {"rank": 4, "scale": 2.5, "dropout": 0.0} | ({"keys": keys} if keys else {})
    linear_to_lora_layers(model, layers, options, use_dora=method == "dora")
    mx.random.seed(0)
    weights = tree_map(lambda w: w + 0.1 * mx.random.normal(w.shape), model.trainable_parameters())
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "adapters.safetensors"), dict(tree_flatten(weights)))
    config = {"fine_tune_type": method, "num_layers": layers, "lora_parameters": options}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return np.array(model.update(weights)(mx.array([IDS]))[0])


def logits_in_mlx_lm(base, folder):
    from mlx_lm.utils import load_adapters, load_model

    return np.array(load_adapters(load_model(base)[0], str(folder))(mx.array([IDS]))[0])


def logits_in_peft(model, folder):
    from peft import PeftModel

    return torch_logits(PeftModel.from_pretrained(model, folder))


def assert_gradients_equal_pefts(reference, folder):
    """`folder` holds a PEFT adapter that names its base, of which `reference` is the torch model.

    PEFT adds its gradient to its weights and saves them. The difference is then read by our reader,
    which other tests check on logits.
    """
    import torch
    from peft import PeftModel

    theirs = PeftModel.from_pretrained(reference, folder, is_trainable=True).eval()
    ids = torch.tensor([IDS])
    torch.nn.functional.cross_entropy(theirs(ids).logits[0, :-1], ids[0, 1:]).backward()
    with torch.no_grad():
        for weight in theirs.parameters():
            if weight.requires_grad:
                weight += weight.grad
    stepped = folder.with_name(f"{folder.name}-stepped")
    theirs.save_pretrained(stepped, save_embedding_layers=False)

    for checkpointing in (False, True):
        bundle = opened(folder)
        before = _attached(bundle.network)
        after = _attached(opened(bundle.for_adapter(None).origin.source, stepped).network)
        assert after.keys() == before.keys()
        for name, gradients in _gradients(bundle.network, checkpointing).items():
            for ours, old, new in zip(gradients, before[name], after[name], strict=True):
                if isinstance(ours, mx.array):
                    size = float(mx.abs(new - old).max())
                    assert size > 0, name
                    assert_close(np.array(ours), np.array(new - old), TOLERANCE * size + 1e-6)


def _attached(network):
    return Adapters(network).get(Adapters(network).active).factors


def _gradients(network, checkpointing):
    Adapters(network.freeze().train()).attach(Adapters(network).active, trainable=True)
    network.training_mode = TrainingMode(recomputed_blocks=checkpointing * len(network.blocks))

    def loss():
        logits = network.head(network(mx.array([IDS])))[0, :-1]
        return nn.losses.cross_entropy(logits, mx.array(IDS[1:]), reduction="mean")

    return _attached(network.update(nn.value_and_grad(network, loss)()[1]))
