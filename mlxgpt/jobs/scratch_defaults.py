"""Chooses every setting of a from-scratch run that the user left open."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import ValidationError

from mlxgpt import metal, teachable
from mlxgpt.architecture import Architecture, Rope
from mlxgpt.device import machine
from mlxgpt.errors import InputError
from mlxgpt.notices import notice
from mlxgpt.schema_errors import explain_invalid
from mlxgpt.settings.presets import PRESETS, Preset, fitting_preset
from mlxgpt.settings.run import TrainSettings
from mlxgpt.training.job import completed

LEAST_TOKENS = 40
_MOST_CHARACTERS_FOR_CHAR = 2_000_000  # Past this, BPE learns more in the same time.
_MOST_CHAR_VOCABULARY = 16_384
_RARE_CHARACTER = 1e-5  # As a share of the text. Rarer ones are left to byte fallback.
_MOST_HELD_OUT_CHARACTERS = 10**7  # More would measure no better, and take long to score.
_MOST_EPOCHS = 8  # With dropout, about where a small corpus stops helping.
_LEAST_STEPS = 150
_LEAST_FLOP_FOR_CUDA_KERNELS = 5e15  # About a minute of steps for a small model on an H100.


def with_size(settings: TrainSettings, characters: int) -> TrainSettings:
    """The choices that come before tokenizing."""
    settings = settings.with_defaults(preset=fitting_preset(characters, machine.backend() != "cpu"))
    assert settings.preset
    preset = PRESETS[settings.preset]
    use_bpe = settings.vocab_size or characters > _MOST_CHARACTERS_FOR_CHAR
    settings = settings.with_defaults(tokenizer="bpe" if use_bpe else "char")
    width = settings.width or preset.width
    if width == preset.width and settings.architecture in (None, "qwen3"):
        settings = settings.with_defaults(mlp_width=preset.mlp_width)
    return settings.with_defaults(
        architecture="qwen3",
        layers=preset.layers,
        width=width,
        heads=_heads(width, settings.head_dim, preset),
        context=preset.context,
        validation_split=min(0.1, _MOST_HELD_OUT_CHARACTERS / max(characters, 1)),
    )


def with_vocabulary(settings: TrainSettings, sample: Sequence[str]) -> TrainSettings:
    """A preset's vocabulary suits an alphabet. For a script such as Chinese or Korean it grows by
    a token per character, or most characters would take two or three byte tokens."""
    assert settings.preset
    if settings.tokenizer == "char":
        return settings.with_defaults(vocab_size=_MOST_CHAR_VOCABULARY)
    other = "".join(text for text in sample if not text.isascii())
    counts = np.bincount(np.frombuffer(other.encode("utf-32-le", "replace"), np.uint32))[128:]
    needs_all = settings.architecture in teachable.FAMILIES  # These have no byte fallback.
    rare = 0 if needs_all else _RARE_CHARACTER * sum(map(len, sample))
    extra = 256 * round(int((counts > rare).sum()) / 256)
    return settings.with_defaults(vocab_size=PRESETS[settings.preset].vocab_size + extra)


def with_budget(settings: TrainSettings, tokens: int) -> TrainSettings:
    """The choices that follow from the number of training tokens."""
    assert settings.preset and settings.context
    preset, context = PRESETS[settings.preset], min(settings.context, tokens // 2)
    if context < settings.context:
        notice(f"With {tokens:,} tokens to train on, the context is cut to {context}.")
    is_book = settings.tokenizer == "char" and tokens <= _MOST_CHARACTERS_FOR_CHAR
    epochs, rows = _MOST_EPOCHS, preset.batch_size
    if is_book and preset.for_a_book:
        epochs, rows = preset.for_a_book
    budget, rows = min(preset.tokens, epochs * tokens), rows * preset.context // context
    settings = settings.model_copy(update={"context": context}).with_defaults(
        batch_size=max(min(rows, budget // (_LEAST_STEPS * context)), min(rows, 4), 1)
    )
    assert settings.batch_size
    per_step = settings.batch_size * context
    if not (settings.steps or settings.epochs or settings.minutes):
        settings = settings.with_defaults(steps=max(budget // per_step, _LEAST_STEPS), patience=4)
    planned = settings.epochs or (settings.steps * per_step if settings.steps else budget) / tokens
    muon = settings.optimizer != "adamw"
    settings = settings.with_defaults(
        optimizer="muon",
        learning_rate=preset.learning_rate if muon else 0.4 / (settings.width or 1),
        warmup_steps=10 if muon else None,
        weight_decay=preset.weight_decay if muon else 0.1,
        beta1=0.8 if muon else 0.9,
        average=preset.average,
        dropout=_dropout(planned),
    )
    return completed(settings, tokens / per_step)


def with_kernels(settings: TrainSettings, arch: Architecture) -> TrainSettings:
    """On CUDA, MLX compiles our kernels anew in every process, which a short run never wins back.

    It keeps its own on disk, and on a Mac the system keeps both.
    """
    if machine.backend() != "cuda" or (settings.kernels or metal.kernel_choice()) != "auto":
        return settings
    tokens = (settings.steps or math.inf) * (settings.batch_size or 1) * arch.context
    is_short = 6 * arch.parameters * tokens < _LEAST_FLOP_FOR_CUDA_KERNELS
    return settings.model_copy(update={"kernels": "builtin"}) if is_short else settings


def rate_scales(settings: TrainSettings, tied: bool) -> dict[str, float]:
    """An untied embedding's entries are near 1, far larger than a matrix's, so its rate is too."""
    if settings.optimizer == "muon":
        return {"embedding": 0.3 if tied else 5.0, "head": 0.15, "vector": 0.5}
    return {"embedding": 1.0 if tied else 20.0}


def architecture_of(settings: TrainSettings, vocab_size: int) -> Architecture:
    try:
        return _architecture(settings, vocab_size)
    except ValidationError as error:
        raise InputError(explain_invalid(error)) from None


def _architecture(settings: TrainSettings, vocab_size: int) -> Architecture:
    family, width, heads = settings.architecture, settings.width, settings.heads
    assert family and width and heads and settings.layers and settings.context
    size = {"context": settings.context, "layers": settings.layers, "width": width, "heads": heads}
    if family in teachable.FAMILIES:
        shares_keys = settings.kv_heads not in (None, heads)
        if shares_keys or settings.head_dim not in (None, width // heads):
            raise InputError(f"--kv-heads and --head-dim cannot be chosen in {family}")
        return teachable.teachable_architecture(
            family, vocab_size=vocab_size, mlp_width=settings.mlp_width, **size
        )
    if settings.head_dim is None and width % (2 * heads):
        raise InputError(f"--width {width} does not split into {heads} heads of even size")
    head_dim, gated = settings.head_dim or width // heads, family == "qwen3"
    return Architecture(
        family=family,
        vocab_size=vocab_size,
        kv_heads=settings.kv_heads or heads,
        head_dim=head_dim,
        # Either way about 8 × width² weights, in multiples of 64 so that they can be quantized.
        mlp_width=settings.mlp_width or (math.ceil(width / 24) * 64 if gated else 4 * width),
        activation="silu" if gated else "relu2",
        gated=gated,
        qk_norm="rms" if gated else None,
        rope=Rope(dims=head_dim),
        **size,
    )


def _heads(width: int, head_dim: int | None, preset: Preset) -> int:
    """Heads of 64 where the width allows, since MLX fuses attention at that size."""
    if head_dim:
        return max(width // head_dim, 1)
    if width == preset.width:
        return preset.heads
    return next((n for n in range(width // 64, 1, -1) if width % (2 * n) == 0), 1)


def _dropout(epochs: float) -> float:
    """Zero below three epochs, and growing with the number of epochs from there."""
    return 0.0 if epochs < 3 else round(min(0.08 * math.log2(epochs / 2), 0.4), 2)
