"""Supervised fine-tuning: the model learns to write the data's answers and text."""

from collections import Counter
from collections.abc import Sequence

from mlxgpt.data.example import Conversation, Example, Text
from mlxgpt.data.format_table import SOURCE_CODE, format_of_file
from mlxgpt.data.tokens.format_1 import Format1Encoder
from mlxgpt.data.tokens.packing import Encoded
from mlxgpt.data.tokens.tuning import ExampleEncoder, Split
from mlxgpt.errors import InputError
from mlxgpt.jobs import finetune_defaults as defaults
from mlxgpt.jobs.before_after import choose_trial
from mlxgpt.jobs.layout import lay_out
from mlxgpt.jobs.objectives.recipe import Course, Material, Recipe, Setup, require_usable
from mlxgpt.jobs.objectives.replay.course import may_replay, with_replay, without_replay
from mlxgpt.settings.finetune import FinetuneSettings
from mlxgpt.store.bundle import Bundle
from mlxgpt.terminal import counted
from mlxgpt.training.next_token import NextToken

_FEWEST_STEPS = 30
_LEAST_PASSAGE = 64  # Characters.


def build(setup: Setup, epochs: int | None = None) -> Course:
    """`epochs` replaces the usual rule for the length of a run that is given none."""
    bundle, material, asked = setup.bundle, setup.material, setup.settings
    settings = asked.with_defaults(validation_split=defaults.validation_split(material.train))
    train, held_out, notes, is_own_split = _encode(bundle, material, settings)
    if is_own_split:
        if asked.validation_split:
            raise InputError(
                "The data has its own validation file, so leave out --validation-split."
            )
        settings = settings.model_copy(update={"validation_split": 0.0})

    mean = sum(map(len, train)) / len(train)
    settings = settings.with_defaults(batch_size=defaults.batch_size(len(train), mean))
    batches = lay_out(bundle.network, train, held_out, settings)
    architecture, replays = bundle.network.architecture, may_replay(setup)
    if epochs and not (asked.steps or asked.epochs or asked.minutes):
        settings = settings.with_defaults(
            steps=max(epochs * batches.steps_per_epoch, _FEWEST_STEPS)
        )
    settings = defaults.for_schedule(
        settings, train, batches.steps_per_epoch, architecture, bool(held_out), replays=replays
    )
    repeats_chats = train[0].is_dialogue and (settings.steps or 0) > batches.steps_per_epoch
    loaded = defaults.default_checkpoint(asked, is_own_split, repeats_chats)
    settings = settings.with_defaults(default_checkpoint=loaded)

    if setup.base_is_chat and any(map(_is_document, material.train)):
        notes.append(
            "From plain text a model learns to write like it, and not to answer questions about "
            "it. For that, add --for-questions."
        )
    if bundle.network.packs and _repeats_passages_last(material.train):
        notes.append(
            "Many questions are followed by the same passage, which is computed again for each. "
            "Training is faster with the passage first, as in --prompt-column context,question."
        )
    summary = f"{_contents(train)}, {len(held_out) or 'none'} held out"
    trial = choose_trial(bundle.tokenizer, held_out or train, bool(held_out))
    course = Course(settings, batches, NextToken(settings), summary, trial, notes)
    return with_replay(course, setup, train) if replays else without_replay(course)


def _contents(train: Sequence[Encoded]) -> str:
    """A correction counts once, although `train` holds several copies of it."""
    chats = (one.conversation for one in train)
    copies = [str(chat.messages) for chat in chats if chat and chat.is_correction]
    counts = {"example": len(train) - len(copies), "correction": len(set(copies))}
    return " and ".join(counted(count, noun) for noun, count in counts.items() if count)


def _is_document(example: Example) -> bool:
    is_file = isinstance(example, Text) and example.is_file
    return is_file and format_of_file(example.source) is not SOURCE_CODE


def _repeats_passages_last(examples: Sequence[Example]) -> bool:
    """Whether a third of the text repeats what follows a question. Only prefixes can be shared."""
    chats = (one for one in examples if isinstance(one, Conversation))
    turns = [turn for chat in chats for turn in chat.messages if turn["role"] != "system"]
    endings = Counter(t["content"].partition("\n\n")[2] for t in turns if t["role"] == "user")
    repeated = sum(len(text) * (n - 1) for text, n in endings.items() if len(text) > _LEAST_PASSAGE)
    return 3 * repeated > sum(len(turn["content"]) for turn in turns)


def _encode(bundle: Bundle, material: Material, settings: FinetuneSettings) -> Split:
    context = bundle.network.architecture.context
    kind = Format1Encoder if settings.legacy_reading else ExampleEncoder
    encoder = kind(bundle.tokenizer, context, settings.max_length)
    share = settings.validation_split or 0.0
    split = encoder.split(material.train, material.held_out, share, settings.seed)
    require_usable(bundle, settings, split.train, split.held_out, split.notes)
    return split


RECIPE = Recipe(build)
