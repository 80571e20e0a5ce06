"""Which weights each fine-tuning method trains, and how a run's saved ones go back in."""

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from mlxgpt.errors import InputError
from mlxgpt.finetune_settings import FinetuneSettings
from mlxgpt.model.lora import Adapters, new_adapter
from mlxgpt.model.network import Network
from mlxgpt.model.projections import matrix_layers, projections, select_projections
from mlxgpt.model.quantize import dequantize
from mlxgpt.model.trees import flattened


def prepare_tuning(network: Network, settings: FinetuneSettings, name: str = "tuned") -> None:
    """Leaves unfrozen just what the method trains. Nothing below it gets a backward pass."""
    Adapters(network).merge()  # A base that was itself tuned is taken as it answers.
    if settings.method == "lora":
        network.freeze()
        _attach_new_adapter(network, settings, name)
        return
    for module in [network] if settings.method == "full" else _last_blocks(network, settings):
        dequantize(module)
    network.freeze()
    for module in _trained_modules(network, settings):
        module.unfreeze()


def restore_tuning(
    network: Network, settings: FinetuneSettings, weights: dict[str, mx.array], name: str
) -> None:
    """Makes a base into the tuned model. An adapter ends up attached as `name`."""
    prepare_tuning(network, settings, name)
    _load_trained(network, settings, weights, name)


def restore_adapter(
    network: Network, settings: FinetuneSettings, weights: dict[str, mx.array], name: str
) -> None:
    """Adds a LoRA run's adapter to those that the network has, and attaches it."""
    network.freeze()
    _attach_new_adapter(network, settings, name)
    try:
        _load_trained(network, settings, weights, name)
    except InputError:
        Adapters(network).delete(name)
        raise


def _attach_new_adapter(network: Network, settings: FinetuneSettings, name: str) -> None:
    if settings.rank is None or settings.alpha is None:
        raise InputError("The run's record is damaged: it gives no rank and alpha.")
    targets = select_projections(network, settings.targets, settings.blocks)
    adapters = Adapters(network)
    adapters.add(name, new_adapter(targets, settings.rank, settings.alpha, settings.seed))
    adapters.attach(name, trainable=True, dropout=settings.lora_dropout or 0.0)


def _load_trained(
    network: Network, settings: FinetuneSettings, weights: dict[str, mx.array], name: str
) -> None:
    trained = flattened(network.trainable_parameters())
    for key in sorted(trained.keys() | weights.keys()):
        if key not in trained or key not in weights or trained[key].shape != weights[key].shape:
            raise InputError(f"The checkpoint of {name} does not fit its base model, at {key}.")
    network.update(tree_unflatten([(k, w.astype(trained[k].dtype)) for k, w in weights.items()]))
    if settings.method == "lora":
        Adapters(network).attach(name)


def _last_blocks(network: Network, settings: FinetuneSettings) -> list[nn.Module]:
    return list(network.blocks[-(settings.blocks or 1) :])


def _trained_modules(network: Network, settings: FinetuneSettings) -> list[nn.Module]:
    if not settings.targets:
        return [network] if settings.method == "full" else _last_blocks(network, settings)
    chosen = select_projections(network, settings.targets, settings.blocks)
    layers = matrix_layers(network)
    paths = {target.path for target in chosen}
    for other in projections(network).values():
        if other.path in paths and other not in chosen:
            raise InputError(
                f"{other.name} shares a matrix with another target, so without LoRA they train "
                "together. Add it to --targets."
            )
    if any("scales" in layers[path] for path in paths):
        raise InputError("A quantized matrix outside the blocks needs --method lora or full.")
    return [layers[path] for path in paths]
