"""The options of a run. One declaration serves flags, TOML files and keywords.

An option left as None is chosen from the data and the machine, and the run records the choice.
"""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, field_validator, model_validator

from mlxgpt.errors import InputError
from mlxgpt.extras import install_advice
from mlxgpt.files import as_path
from mlxgpt.schema_errors import as_flag, as_key, explain_invalid
from mlxgpt.settings import KERNELS_HELP, KernelChoice
from mlxgpt.settings.data import DataSettings
from mlxgpt.settings.toml_file import read_settings_file

PresetName = Literal["tiny", "mini", "small", "medium", "gpt2"]
Family = Literal["qwen3", "arcee", "teachable-v1", "teachable-v2"]
TrackerName = Literal["tensorboard", "wandb"]  # Each is also the name of its module and its extra.
ReportTo = Literal[TrackerName, "none"]


def option(default: Any, description: str, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


class RunSettings(DataSettings):
    """What `train` and `finetune` share."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    out: Path | None = option(None, "Folder for the run. A new one under ./runs by default.")
    seed: int = option(0, "Seed for the weights, the data order and dropout.", ge=0, lt=2**32)
    prompt: str | None = option(None, "Text to continue in the samples shown during training.")
    report_to: tuple[ReportTo, ...] = option(
        (), "Send the run's figures there too. May be repeated."
    )

    steps: int | None = option(None, "Train for this many steps.", ge=1)
    epochs: float | None = option(None, "Train for this many passes over the data.", gt=0)
    minutes: float | None = option(None, "Train for this long, not counting evaluation.", gt=0)
    target_loss: float | None = option(None, "Stop once the validation loss is this low.", gt=0)
    patience: int | None = option(
        None, "Stop after this many evaluations without a new best; 0 never stops.", ge=0
    )
    validation_split: float | None = option(None, "Share of the data to hold out.", ge=0, lt=1)
    eval_every: int | None = option(None, "Steps between evaluations.", ge=1)
    save_every: int | None = option(
        None, "Steps between checkpoints, besides those at evaluations and every 10 minutes.", ge=1
    )

    batch_size: int | None = option(None, "Rows in a step, over all machines.", ge=1, le=2**20)
    accumulate: int = option(1, "Split each step into at least this many micro-batches.", ge=1)
    optimizer: Literal["muon", "adamw"] | None = option(
        None, "Muon for the blocks' matrices and AdamW for the rest, or AdamW for all."
    )
    learning_rate: float | None = option(None, "Peak learning rate.", gt=0)
    schedule: Literal["linear", "cosine", "constant"] = option("linear", "How the rate decays.")
    warmup_steps: int | None = option(None, "Steps over which the rate rises.", ge=0)
    final_rate: float = option(0.0, "Last learning rate, as a share of the peak.", ge=0, le=1)
    weight_decay: float | None = option(None, "Decoupled decay of the matrices.", ge=0)
    beta1: float | None = option(None, "AdamW's decay of the mean gradient.", ge=0, lt=1)
    beta2: float | None = option(None, "AdamW's decay of the squared gradient.", ge=0, lt=1)
    clip_norm: float = option(1.0, "Largest gradient norm; 0 turns clipping off.", ge=0)
    average: float | None = option(
        None, "Use a running average of the weights over this share of the run.", ge=0, le=1
    )
    dropout: float | None = option(None, "Dropout of the embedding and block outputs.", ge=0, lt=1)
    attention_dropout: float = option(0.0, "Dropout of attention weights.", ge=0, lt=1)
    layer_drop: float = option(0.0, "Chance that a row skips a layer.", ge=0, lt=1)
    label_smoothing: float = option(0.0, "Target mass spread over all tokens.", ge=0, lt=1)
    orthogonal_gradients: bool = option(False, "Drop each gradient's part along its weight.")

    checkpointing: bool | None = option(
        None, "Recompute activations to save memory. On by default only where needed."
    )
    precision: Literal["auto", "float32", "bfloat16"] = option(
        "auto", "Type to compute in; auto is bfloat16 on a GPU. Trained weights stay float32."
    )
    kernels: KernelChoice | None = option(None, KERNELS_HELP)

    @field_validator("report_to", mode="before")
    @classmethod
    def _one_or_several(cls, names: object) -> object:
        return (names,) if isinstance(names, str) else names or ()

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give only one of --steps and --epochs")
        return self

    @model_validator(mode="after")
    def _rate_decays(self) -> Self:
        if self.final_rate and self.schedule == "constant":
            raise ValueError("--final-rate needs a --schedule that decays")
        return self

    @classmethod
    def gather(cls, options: Mapping[str, Any], config: str | Path | None = None) -> Self:
        """Settings from a TOML file, overridden by `options`."""
        stored = read_settings_file(as_path(config, "config")) if config else {}
        if {"steps", "epochs"} & options.keys():  # One budget replaces the other.
            stored = {key: value for key, value in stored.items() if key not in ("steps", "epochs")}
        try:
            return cls.model_validate({**stored, **options}).require_trackers()
        except ValidationError as error:
            place = error.errors()[0]["loc"]
            if place and place[0] in stored and place[0] not in options:
                raise InputError(f"{config}: {explain_invalid(error, as_key)}") from None
            raise InputError(explain_invalid(error, as_flag)) from None

    @property
    def trackers(self) -> list[TrackerName]:
        return [name for name in dict.fromkeys(self.report_to) if name != "none"]

    def require_trackers(self) -> Self:
        """Not a validator, because a stored run must open where they are not installed."""
        for name in self.trackers:
            # A folder of logs named `wandb` would pass for a package, but has no origin.
            if not getattr(find_spec(name), "origin", None):
                raise InputError(
                    f"Reporting to {name} needs that package. {install_advice(name)} "
                    "To go without, give --report-to none."
                )
        return self

    def with_defaults(self, **defaults: Any) -> Self:
        """These settings, with each option that is None taken from `defaults`."""
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return self.model_copy(update=unset)


class TrainSettings(RunSettings):
    """Training from scratch."""

    preset: PresetName | None = option(None, "Size of the model. Fits the data by default.")
    tokenizer: Literal["char", "bpe"] | None = option(None, "Characters, or learned word pieces.")
    vocab_size: int | None = option(None, "Most tokens in the vocabulary.", ge=1, le=2**20)
    architecture: Family | None = option(None, "Model family, which sets where it can be exported.")
    layers: int | None = option(None, "Transformer blocks.", ge=1)
    width: int | None = option(None, "Width of the residual stream.", ge=2)
    heads: int | None = option(None, "Attention heads.", ge=1)
    kv_heads: int | None = option(None, "Key/value heads, shared by groups of heads.", ge=1)
    head_dim: int | None = option(None, "Width of a head.", ge=2, multiple_of=2)
    mlp_width: int | None = option(None, "Width inside the MLP.", ge=1)
    context: int | None = option(None, "Tokens that the model sees at once.", ge=2)
