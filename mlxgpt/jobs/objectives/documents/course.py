"""`--for-questions`: supervised tuning on questions that a model writes about the documents."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from mlxgpt import metal
from mlxgpt.data.example import Conversation, Example, Omissions, Text
from mlxgpt.data.format_table import SOURCE_CODE, format_of, split_suffix
from mlxgpt.data.read import read_examples
from mlxgpt.data.splits import split_paths
from mlxgpt.data.unanswered import UNANSWERED
from mlxgpt.errors import InputError
from mlxgpt.integers import ceil_div
from mlxgpt.jobs.objectives import sft
from mlxgpt.jobs.objectives.documents.pair_files import Drafts, Pair, keep_pairs, kept_pairs
from mlxgpt.jobs.objectives.documents.passages import Passage, passages_in
from mlxgpt.jobs.objectives.documents.writer import WORDINGS, Writer, Written, left_open
from mlxgpt.jobs.objectives.recipe import Course, Material, Recipe, Setup
from mlxgpt.jobs.objectives.replay.prompts import words_of
from mlxgpt.jobs.teacher import TeacherSource
from mlxgpt.notices import notice, quiet
from mlxgpt.runs.folder import Run
from mlxgpt.settings.finetune import FinetuneSettings
from mlxgpt.store.bundle import Bundle
from mlxgpt.terminal import format_duration
from mlxgpt.training.memory import plan_memory

_EPOCHS = 6  # However long the documents are: each fact is new, and takes as many repeats.
_MOST_PLANNED = 500  # Statements. Half as many already get the largest default batch.
_SECONDS_BETWEEN_NOTICES = 15
# It stands for the pairs until they are written, so that the run is set up for conversations.
_TO_BE_WRITTEN = Conversation([{"role": "user", "content": "?"}, UNANSWERED])


def with_objective(paths: Sequence[Path], settings: FinetuneSettings) -> FinetuneSettings:
    """A teacher that is given documents writes questions, since it does not know what they say."""
    is_told = settings.objective or settings.text_column or settings.prompt_column
    if (
        settings.teacher
        and not (is_told or settings.for_questions)
        and _are_documents(paths, settings)
    ):
        settings = settings.model_copy(update={"for_questions": True})
    return settings.with_defaults(objective="sft") if settings.for_questions else settings


def _are_documents(paths: Sequence[Path], settings: FinetuneSettings) -> bool:
    """Judged by the first example. A .txt file may as well be a list of prompts."""
    with quiet(), suppress(InputError):
        first = next(read_examples(split_paths(paths, settings)[0], settings, Omissions()))
        if isinstance(first, Text) and first.is_file:
            suffix = split_suffix(first.source)[1]
            kind = format_of(suffix)
            return bool(kind.module) and kind is not SOURCE_CODE and suffix not in (".txt", ".text")
    return False


def read(paths: Sequence[Path], settings: FinetuneSettings) -> Material:
    if settings.objective != "sft":
        raise InputError(f"--for-questions does not apply to --objective {settings.objective}.")
    material = Material.read(paths, settings)
    if not any(isinstance(example, Text) for example in material.train):
        raise InputError("--for-questions needs documents, and the data has only conversations.")
    return replace(material, train=[*material.train, _TO_BE_WRITTEN])


def build(setup: Setup) -> Course:
    if setup.run:
        return _course(setup, kept_pairs(setup.run))
    passages = passages_in([one for one in setup.material.train if isinstance(one, Text)])
    if not passages:
        raise InputError("The documents have no sentences to ask about.")
    # Bad options, and a model that is too large, are refused before the slow part.
    planned = _planned(replace(setup, has_weights=False), passages)
    if not setup.has_weights:
        return planned
    batches, settings = planned.batches, setup.settings
    plan_memory(
        setup.bundle.network, planned.settings, batches.largest_shape, packing=batches.packing
    )

    writer = TeacherSource(settings, None, True).bundle if settings.teacher else setup.bundle
    name, drafts = writer.name, Drafts(passages, (writer.origin.digest(), settings.seed))
    with metal.using_kernels(settings.kernels):
        written = _write(passages, writer, settings.seed, drafts)
    del writer  # Training does not need a teacher.
    mx.clear_cache()
    pairs = _pairs(passages, written, name)
    course = _course(setup, pairs)

    def keep(run: Run) -> None:
        keep_pairs(run, pairs)
        drafts.remove()
        course.keep(run)
        notice(f"The {len(pairs):,} questions and answers are in {run.questions_path}.")

    return replace(course, keep=keep)


def _course(setup: Setup, pairs: Sequence[Pair]) -> Course:
    """The user's own conversations are learned too, or are the held-out data."""
    train, held_out = map(_conversations, (setup.material.train, setup.material.held_out))
    material = Material([*map(_as_conversation, pairs), *train], held_out)
    return sft.build(replace(setup, material=material), epochs=_EPOCHS)


def _conversations(examples: Sequence[Example]) -> list[Example]:
    return [one for one in examples if isinstance(one, Conversation) and one != _TO_BE_WRITTEN]


def _as_conversation(pair: Pair) -> Conversation:
    turns = ("user", pair.question), ("assistant", pair.answer)
    return Conversation(
        [{"role": role, "content": text} for role, text in turns], None, pair.source
    )


def _planned(setup: Setup, passages: Sequence[Passage]) -> Course:
    """With stand-ins for the pairs: about as many, and as long.

    Encoding them is slow, so long documents are planned on statements of every length, from the
    longest down, and the steps are scaled up.
    """
    facts = [(fact, passage.source) for passage in passages for fact in passage.facts]
    facts.sort(key=lambda one: -len(one[0]))
    stand_ins = [
        Pair(f"{wording} {fact[:60]}?", fact, source)
        for fact, source in facts[:: ceil_div(len(facts), _MOST_PLANNED)]
        for wording in range(WORDINGS)
    ]
    course = _course(setup, stand_ins)
    if len(facts) <= _MOST_PLANNED:
        return course
    own = len(_conversations(setup.material.train))
    settings, examples = course.settings, own + WORDINGS * len(facts)
    if settings.steps and not setup.settings.steps:
        steps = settings.steps * examples // (own + len(stand_ins))
        settings = settings.model_copy(update={"steps": steps})
    return replace(course, settings=settings, summary=f"about {examples:,} examples")


def _write(
    passages: Sequence[Passage], bundle: Bundle, seed: int, drafts: Drafts
) -> list[list[Written]]:
    found = [drafts.get(number) for number in range(len(passages))]
    left = [number for number, pairs in enumerate(found) if pairs is None]
    earlier = len(passages) - len(left)
    notice(
        f"{bundle.name} writes questions about {len(passages):,} passage"
        + "s" * (len(passages) != 1)
        + (f", of which {earlier:,} were done before." if earlier else ".")
        + " If you stop it, the same command goes on from there."
    )
    writer = Writer(bundle, seed)
    began = told = time.monotonic()
    for count, number in enumerate(left, 1):
        found[number] = pairs = writer.pairs_for(passages[number])
        drafts.put(number, pairs)
        if (now := time.monotonic()) - told >= _SECONDS_BETWEEN_NOTICES and count < len(left):
            told, rest = now, format_duration((now - began) / count * (len(left) - count))
            notice(f"Passage {earlier + count:,} of {len(passages):,} is done, {rest} left.")
    return [pairs or [] for pairs in found]


def _pairs(passages: Sequence[Passage], written: list[list[Written]], writer: str) -> list[Pair]:
    """A question that was written for two statements is too vague. No statement is left out."""
    asked = {(tuple(words_of(one.question)), one.statement) for some in written for one in some}
    uses = Counter(words for words, _ in asked)
    pairs, unasked = list[Pair](), 0
    for passage, some in zip(passages, written, strict=True):
        clear = [one for one in some if uses[tuple(words_of(one.question))] == 1]
        for fact in passage.facts:
            own = [one for one in clear if one.statement == fact]
            unasked += not own
            for one in own or [left_open(fact, passage)]:
                pairs.append(Pair(one.question, one.answer, passage.source))
    if unasked:
        total = sum(len(passage.facts) for passage in passages)
        notice(
            f"{writer} wrote no usable question for {unasked:,} of {total:,} statements, so those "
            "are learned from their first words. A larger --teacher may do better."
        )
    return pairs


RECIPE = Recipe(build, read)
