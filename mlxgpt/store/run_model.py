"""The model that a run has trained so far."""

from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from mlxgpt.architecture import Architecture
from mlxgpt.errors import InputError
from mlxgpt.model.gpt import GPT
from mlxgpt.model.network import Network
from mlxgpt.runs.folder import Run
from mlxgpt.store.bundle import Bundle, Origin
from mlxgpt.store.checkpoints import Choice, choose_checkpoint
from mlxgpt.tokenizer import Tokenizer, load_tokenizer
from mlxgpt.validation import parse_stored


def recorded_architecture(run: Run) -> Architecture:
    return parse_stored(Architecture, run.record.architecture, run.record_path)


def run_tokenizer(run: Run) -> Tokenizer:
    if not run.tokenizer_dir.is_dir():
        raise InputError(f"{run.path} has no tokenizer folder; it may not have begun training yet.")
    tokenizer = load_tokenizer(run.tokenizer_dir)
    if run.record.data.get("tokenizer", tokenizer.fingerprint) != tokenizer.fingerprint:
        raise InputError(
            f"{run.tokenizer_dir} is not the tokenizer that this run was trained with."
        )
    return tokenizer


def open_run(run: Run, base: Bundle | None, choice: Choice) -> Bundle:
    """`base` is the model that a fine-tuning run started from."""
    checkpoint = choose_checkpoint(run, choice)
    path, weights = checkpoint.path, checkpoint.tensors()
    tokenizer = run_tokenizer(run)
    origin = Origin(str(run.path.resolve()), (path,), step=checkpoint.step)
    network: Network
    if base is None:
        network = _trained_network(run, weights, path)
    else:
        _restore(base, run, weights)
        network = base.network
        was_packed = base.origin.was_packed or bool(run.record.settings.get("bits"))
        origin = replace(origin, config=base.origin.config, was_packed=was_packed)
    is_chat = tokenizer.has_chat_template and bool(run.record.data.get("chat", True))
    has_markers = bool(run.record.data.get("has_markers", True))
    return Bundle(network, tokenizer, run.name, is_chat, origin, has_markers)


def _trained_network(run: Run, weights: dict[str, mx.array], path: Path) -> GPT:
    network = GPT(recorded_architecture(run))
    try:
        network.load_weights(list(weights.items()))
    except ValueError as error:
        raise InputError(f"{path} does not fit the model in run.json: {error!s:.200}") from None
    return network


def _restore(base: Bundle, run: Run, weights: dict[str, mx.array]) -> None:
    from mlxgpt.finetune_settings import FinetuneSettings
    from mlxgpt.model.tuning import restore_tuning

    settings = parse_stored(FinetuneSettings, run.record.settings, run.record_path)
    restore_tuning(base.network, settings, weights, run.name)
