"""Model folders for transformers and for mlx-lm."""

from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx

from mlxgpt.architecture import Architecture
from mlxgpt.errors import InputError
from mlxgpt.exporters.hf_config import layer_types
from mlxgpt.exporters.tensors import split_tensors
from mlxgpt.files import write_json
from mlxgpt.model.network import Network
from mlxgpt.store.families import FAMILIES
from mlxgpt.store.hf_config import ACTIVATIONS, Config
from mlxgpt.store.weight_files import INDEX, WHOLE

Tensors = dict[str, mx.array]
SHARD_BYTES = 4 * 10**9


def for_transformers(network: Network, architecture: Architecture) -> Tensors:
    turn = FAMILIES[architecture.family].transposed
    return {
        name: values.T if turn and in_block else values
        for name, in_block, values in _published(network, architecture)
    }


def for_mlx_lm(network: Network, architecture: Architecture) -> Tensors:
    """mlx-lm turns GPT-2's matrices as it reads them, unless they are under `model.`."""
    return {
        name.replace("transformer.", "model.", 1): values
        for name, _, values in _published(network, architecture)
    }


def _published(
    network: Network, architecture: Architecture
) -> Iterator[tuple[str, bool, mx.array]]:
    offset = FAMILIES[architecture.family].gain_offset
    for projection, published, kind, values in split_tensors(network, architecture):
        if offset and projection.endswith("norm"):
            values = values - offset
        yield f"{published}.{kind}", projection.startswith("blocks."), values


def mlx_lm_config(architecture: Architecture, config: Config) -> Config:
    """Refuses what mlx-lm would not load, or would load and compute differently."""
    family = FAMILIES[architecture.family]
    fixed_activation = ACTIVATIONS[family.defaults[family.keys["activation"]]]
    faults = {
        f"has no {architecture.family} architecture": architecture.family == "arcee",
        f"ignores the activation {architecture.activation}": architecture.activation
        != fixed_activation,
        "has no biases in this family": family.fixed.get("qk_norm") and architecture.qkv_bias,
        "has only a tied head for GPT-2": architecture.family == "gpt2" and not architecture.tied,
    }
    for fault, applies in faults.items():
        if applies:
            raise InputError(
                f"mlx-lm could not run this model: it {fault}. Use --format hf or gguf."
            )
    if architecture.family == "gpt2":
        return config | {"n_ctx": architecture.context}
    if architecture.family == "mistral" and architecture.window:
        return config | {"layer_types": layer_types(architecture)}  # Or it would not slide.
    return config


def packing_config(network: Network) -> Config:
    """mlx-lm takes these as a sign, and reads each matrix's own packing from its shapes."""
    packed = [layer for layer in network.modules() if "scales" in layer]
    if not packed:
        return {}
    packing = {"group_size": packed[0].group_size, "bits": packed[0].bits, "mode": packed[0].mode}
    return {"quantization": packing, "quantization_config": packing}


def write_weights(folder: Path, tensors: Tensors, config: Config, file_format: str) -> None:
    """`file_format` is what the files' metadata calls their layout: pt or mlx."""
    folder.mkdir(parents=True, exist_ok=True)
    floats = [values for values in tensors.values() if mx.issubdtype(values.dtype, mx.floating)]
    dtype = str(max(floats, key=lambda values: values.size).dtype).rpartition(".")[2]
    write_json(folder / "config.json", config | {"dtype": dtype, "torch_dtype": dtype})
    total = sum(values.nbytes for values in tensors.values())
    shards = _divide(tensors)
    count = len(shards)
    names = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    places = {}
    for name in names if count > 1 else [WHOLE]:
        shard = shards.pop(0)
        places |= dict.fromkeys(shard, name)
        with (folder / name).open(
            "wb"
        ) as file:  # Python's file, so that a full disk is an OSError.
            mx.save_safetensors(file, shard, {"format": file_format})
    if count > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def _divide(tensors: Tensors) -> list[Tensors]:
    """Empties `tensors`, so that each shard's copies are freed once it is written."""
    shards: list[Tensors] = [{}]
    size = 0
    for name in list(tensors):
        values = tensors.pop(name)
        if size and size + values.nbytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = values
        size += values.nbytes
    return shards
