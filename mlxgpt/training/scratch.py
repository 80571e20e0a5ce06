"""Training a new model on text."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxgpt import teachable
from mlxgpt.architecture import Architecture
from mlxgpt.data.corpus import builtin_corpus, corpus_texts, load_corpus
from mlxgpt.data.discovery import Paths, as_paths
from mlxgpt.data.splits import split_paths
from mlxgpt.data.windows import Ids, Windows
from mlxgpt.errors import InputError
from mlxgpt.runs.folder import Run, RunRecord
from mlxgpt.settings import TrainSettings
from mlxgpt.store.bundle import Bundle, Origin
from mlxgpt.store.run_model import recorded_architecture, run_tokenizer
from mlxgpt.terminal import format_count
from mlxgpt.tokenizer import Tokenizer, train_tokenizer
from mlxgpt.training import recipe
from mlxgpt.training.conduct import conduct
from mlxgpt.training.initial import new_network
from mlxgpt.training.job import Callback, Job, Result
from mlxgpt.training.memory import Estimate, plan_memory
from mlxgpt.training.recorded import (
    create_run,
    describe_data,
    free_place,
    recorded_data,
    settings_to_resume,
)

_CHARACTERS_PER_PIECE = 3.5
_CHAR_VOCABULARY = 256
_MOST_CHARACTERS_COUNTED = 2**25


@dataclass(frozen=True)
class _Text:
    train: Ids
    held_out: Ids
    is_chat: bool
    has_markers: bool  # One text alone has no marks of its start and end.


def train(
    data: Paths = (),
    *,
    on_event: Callback | None = None,
    config: str | Path | None = None,
    **options: Any,
) -> Result:
    """Train a model on files or folders, by default a built-in text.

    The options are the fields of `TrainSettings`, laid over those in the TOML file `config`.
    """
    settings = TrainSettings.gather(options, config)
    return conduct(lambda: _begin(as_paths(data), settings), reopen, on_event)


def plan_training(data: Paths = (), **options: Any) -> Estimate:
    """Roughly what `train` would do, without tokenizing or writing a run."""
    settings, paths = TrainSettings.gather(options), as_paths(data) or [builtin_corpus()]
    settings, characters = _sized(paths, settings)
    by_pieces = settings.tokenizer == "bpe"
    tokens = max(int(characters / (_CHARACTERS_PER_PIECE if by_pieces else 1)), recipe.LEAST_TOKENS)
    settings = recipe.with_budget(settings, int(tokens * (1 - (settings.validation_split or 0))))
    assert settings.vocab_size and settings.batch_size and settings.context
    arch = recipe.architecture_of(settings, settings.vocab_size if by_pieces else _CHAR_VOCABULARY)
    memory = plan_memory(new_network(arch, 0), settings, (settings.batch_size, settings.context))
    return Estimate(_describe(settings, arch, tokens), settings.steps, memory)


def reopen(run: Run) -> Job:
    settings, tokenizer = settings_to_resume(run, TrainSettings), run_tokenizer(run)
    text = _tokenize(*split_paths(recorded_data(run)), settings, tokenizer)
    return _job(settings, recorded_architecture(run), tokenizer, text)


def _begin(given: list[Path], settings: TrainSettings) -> tuple[Run, Job]:
    free_place(settings, given)
    paths = given or [builtin_corpus()]
    settings, _ = _sized(paths, settings)
    train_paths, held_out_paths = split_paths(paths)
    tokenizer = _new_tokenizer(train_paths, settings)
    text = _tokenize(train_paths, held_out_paths, settings, tokenizer)
    if text.is_chat:
        tokenizer = tokenizer.with_chat_template()
    settings = recipe.with_budget(settings, len(text.train))
    architecture = recipe.architecture_of(settings, tokenizer.vocab_size)
    job = _job(settings, architecture, tokenizer, text)
    plan_memory(job.bundle.network, settings, job.batches.largest_shape)  # Refuses before writing.
    out = free_place(settings, given)
    record = RunRecord(
        kind="train",
        settings=settings.model_dump(mode="json", exclude={"out"}),
        architecture=architecture.model_dump(mode="json"),
        data=describe_data(paths, out)
        | {
            "builtin": not given,
            "chat": text.is_chat,
            "has_markers": text.has_markers,
            "tokenizer": tokenizer.fingerprint,
        },
    )
    return create_run(out, record, tokenizer), job


def _sized(paths: list[Path], settings: TrainSettings) -> tuple[TrainSettings, int]:
    characters = 0
    for text in corpus_texts(paths, settings):
        characters += len(text)
        if characters > _MOST_CHARACTERS_COUNTED:  # So large that its size on disk says enough.
            files = (file for path in paths for file in (path, *path.rglob("*")) if file.is_file())
            characters = max(characters, sum(file.stat().st_size for file in files))
            break
    return recipe.with_size(settings, characters), characters


def _new_tokenizer(paths: Sequence[Path], settings: TrainSettings) -> Tokenizer:
    assert settings.tokenizer and settings.vocab_size
    texts = corpus_texts(paths, settings)
    if settings.architecture in teachable.FAMILIES:
        from mlxgpt.tokenizer.teachable_training import train_teachable_tokenizer

        return train_teachable_tokenizer(settings.tokenizer, texts, settings.vocab_size)
    return train_tokenizer(settings.tokenizer, texts, settings.vocab_size)


def _tokenize(
    paths: list[Path], held_out_paths: list[Path], settings: TrainSettings, tokenizer: Tokenizer
) -> _Text:
    corpus = load_corpus(paths, settings, tokenizer)
    ids, is_chat = corpus.ids, corpus.description.conversations > 0
    has_markers = is_chat or corpus.description.documents > 1
    if held_out_paths:
        text = _Text(
            ids, load_corpus(held_out_paths, settings, tokenizer).ids, is_chat, has_markers
        )
    else:
        cut = int(len(ids) * (1 - (settings.validation_split or 0)))
        text = _Text(ids[:cut], ids[cut:], is_chat, has_markers)
    if len(ids) < recipe.LEAST_TOKENS or len(text.train) < recipe.LEAST_TOKENS // 2:
        raise InputError(
            f"The data is too short: found {len(ids)} tokens, and training needs at least "
            f"{recipe.LEAST_TOKENS}, half of them not held out."
        )
    if settings.target_loss and len(text.held_out) < 2:
        raise InputError("--target-loss needs held-out data: raise --validation-split.")
    return text


def _job(settings: TrainSettings, arch: Architecture, tokenizer: Tokenizer, text: _Text) -> Job:
    assert settings.batch_size
    network = new_network(arch, settings.seed)
    return Job(
        bundle=Bundle(network, tokenizer, "model", text.is_chat, Origin(""), text.has_markers),
        batches=Windows(
            text.train, text.held_out, settings.batch_size, arch.context, settings.seed
        ),
        settings=settings,
        description=_describe(settings, arch, len(text.train) + len(text.held_out)),
        sample_prompt="Hello!" if text.is_chat else "",
        sample_tokens=240 if settings.tokenizer == "char" else 100,
        rate_scales=recipe.rate_scales(settings, arch.tied),
    )


def _describe(settings: TrainSettings, arch: Architecture, tokens: int) -> str:
    return (
        f"{settings.preset}: {arch.layers} × {arch.width} {arch.family}, context {arch.context}, "
        f"on {format_count(tokens)} {settings.tokenizer} tokens"
    )
