"""A TeachableLLM model's description, from config.json or from the older manifest.json."""

from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from mlxgpt.architecture import Architecture
from mlxgpt.errors import InputError
from mlxgpt.teachable import FAMILIES, teachable_architecture

_FIRST_TYPE = "GenAI_NanoGPT_1"  # V1, as releases up to 0.7 called it.
_FAMILY_OF = {theirs: ours for ours, theirs in FAMILIES.items()} | {_FIRST_TYPE: "teachable-v1"}


def _named(*names: str, **options: Any) -> Any:
    return Field(validation_alias=AliasChoices(*names), **options)


class LoraConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    rank: int = Field(ge=1)
    alpha: float


class AdapterSettings(BaseModel):
    """All that a delta's config adds to its base's."""

    adapters: dict[str, LoraConfig] | None = _named("loraConfig", default=None)
    active: str | None = _named("loraName", default=None)


class TeachableConfig(AdapterSettings):
    kind: str = _named("model_type", "modelType", default=_FIRST_TYPE)
    vocab_size: int = _named("vocab_size", "vocabSize")
    context: int = _named("block_size", "blockSize")
    layers: int = _named("num_hidden_layers", "nLayer")
    heads: int = _named("num_attention_heads", "nHead")
    width: int = _named("hidden_size", "nEmbed", le=2**16)
    mlp_factor: float = _named("mlpFactor", default=4, gt=0, le=2**16)
    rotary: bool | None = _named("useRope", default=None)

    def architecture(self) -> Architecture:
        family = _FAMILY_OF.get(self.kind)
        if family is None:
            raise InputError(f"its model type {self.kind!r:.60} is not one of TeachableLLM's")
        if family == "teachable-v1" and not self.rotary:
            raise InputError(
                "it uses learned positions (useRope is off), and the library never saves that "
                "table, so the trained model cannot be recovered. Train it again with RoPE"
            )
        sizes = self.model_dump(include={"vocab_size", "context", "layers", "heads", "width"})
        return teachable_architecture(
            family, mlp_width=round(self.mlp_factor * self.width), **sizes
        )
