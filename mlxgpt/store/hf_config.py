"""From a Hugging Face config.json to an `Architecture`."""

import math
from typing import Any

from pydantic import ValidationError

from mlxgpt.architecture import Architecture
from mlxgpt.errors import InputError
from mlxgpt.store.families import FAMILIES, Family
from mlxgpt.store.hf_rope import ORIGINAL_CONTEXT, read_rope, rope_settings

Config = dict[str, Any]

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu2": "relu2",
}


def text_config(config: Config) -> Config:
    """The language model's part of a config, with its family's defaults filled in."""
    if config["model_type"] == "gemma3" and isinstance(config.get("text_config"), dict):
        config = config["text_config"] | {"model_type": "gemma3_text"}
    family = FAMILIES.get(config["model_type"])
    return {**family.defaults, **config} if family else config


def is_implemented(config: Config) -> bool:
    return text_config(config)["model_type"] in FAMILIES


def read_architecture(config: Config, name: str) -> Architecture:
    """`name` is what messages call the model."""
    config = text_config(config)
    family = FAMILIES[config["model_type"]]
    try:
        return _read(config, family)
    except InputError as error:
        cause = str(error)
    except ValidationError as error:
        first = error.errors()[0]
        keys = [family.keys.get(str(part), str(part)) for part in first["loc"]]
        cause = ": ".join([*keys, first["msg"].removeprefix("Value error, ")])
    except KeyError as error:
        cause = f"{error.args[0]} is missing"
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"a setting has the wrong kind of value ({error})"
    raise InputError(f"{name} cannot be opened. In its config.json, {cause}.")


def _read(config: Config, family: Family) -> Architecture:
    for key, neutral in family.neutral.items():
        if config.get(key) not in (None, neutral):
            raise InputError(f"{key} = {config[key]!r:.60} is not implemented")
    # Checked once without positions, so that the limits hold before any list is sized by them.
    plain = Architecture.model_validate(_dimensions(config, family))
    fields = plain.model_dump() | _windows(config, family, plain.layers)
    if family.rope:
        fields |= _positions(config, family, plain)
    if family.scales_by_width:
        fields["embedding_scale"] = math.sqrt(plain.width)
        fields["attention_scale"] = 1 / math.sqrt(config["query_pre_attn_scalar"])
    return Architecture.model_validate(fields)


def _dimensions(config: Config, family: Family) -> Config:
    fields = {ours: config[key] for ours, key in family.keys.items() if config.get(key) is not None}
    width, heads = config[family.keys["width"]], config[family.keys["heads"]]
    if not (isinstance(width, int) and isinstance(heads, int) and heads > 0):
        raise InputError(f"{family.keys['width']} and {family.keys['heads']} must be above zero")
    derived = {"kv_heads": heads, "head_dim": width // heads, "mlp_width": 4 * width}
    activation = config[family.keys["activation"]]
    if activation not in ACTIVATIONS:
        raise InputError(f"{family.keys['activation']} = {activation!r:.60} is not implemented")
    chosen = {"family": config["model_type"], "activation": ACTIVATIONS[activation]}
    return derived | fields | chosen | dict(family.fixed)


def _windows(config: Config, family: Family, layers: int) -> Config:
    unused = family.windows == "upper" and not config.get("use_sliding_window")
    if not family.windows or unused or config.get("sliding_window") is None:
        return {}
    kinds = config.get("layer_types")
    if kinds is not None:
        if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
            raise InputError(f"layer_types must be {layers} of full_ or sliding_attention")
        chosen = [n for n, kind in enumerate(kinds) if kind == "sliding_attention"]
    elif family.windows == "pattern":
        chosen = [n for n in range(layers) if (n + 1) % config["sliding_window_pattern"]]
    else:
        first = config["max_window_layers"] if family.windows == "upper" else 0
        chosen = [n for n in range(layers) if n >= first]
    return {"window": config["sliding_window"], "window_layers": chosen} if chosen else {}


def _positions(config: Config, family: Family, plain: Architecture) -> Config:
    settings = rope_settings(config)
    if family.rope != "partial" and settings["partial_rotary_factor"] != 1:
        raise InputError(f"partial_rotary_factor is not implemented for {plain.family}")
    fields: Config = {"rope": read_rope(settings, plain.head_dim)}
    if settings["rope_type"] == "longrope":
        # Past it, every earlier position turns differently, so no cached key would stay right.
        fields["context"] = min(plain.context, settings[ORIGINAL_CONTEXT])
    if family.windows == "pattern":
        fields["window_rope"] = read_rope(rope_settings(config, local=True), plain.head_dim)
    return fields
