"""Data for a run that writes its own answers, and so needs only prompts."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from mlxgpt.data.discovery import Paths, as_paths
from mlxgpt.data.example import AmbiguousData, Conversation, Example, Message, Omissions
from mlxgpt.data.prompts import read_prompts
from mlxgpt.data.read import read_examples, reading_options
from mlxgpt.data.rows.advice import as_prompts, could_be_answer, goal_or_answer, unseen_by_model
from mlxgpt.data.rows.columns import is_ignored, is_passage, label_stem, last_word
from mlxgpt.data.rows.preferences import only_last_scored
from mlxgpt.data.rows.shapes import Shape, find_shape
from mlxgpt.data.rows.unused_fields import Kind, RowType, is_blank, kind_of, repeats
from mlxgpt.data.splits import listed
from mlxgpt.errors import InputError
from mlxgpt.notices import notice, quiet
from mlxgpt.settings.data import DataSettings, PromptSettings

# It ends each prompt, so that the prompt is a conversation like any other.
UNANSWERED: Message = {"role": "assistant", "content": ""}
_TO_BE_READ = ("context", "passage", "story", "choices", "options")  # The last word of a column.


def is_unanswered(example: Example) -> bool:
    return isinstance(example, Conversation) and example.messages[-1] == UNANSWERED


def has_only_prompts(paths: Paths, options: DataSettings) -> bool:
    """Judged by the first row. Data that could be read either way is refused."""
    try:
        first = next(read_examples(paths, options, Omissions()))
    except InputError as refusal:
        _require_only_prompts(paths, options, refusal)
        return True
    if isinstance(first, Conversation) or options.text_column:
        return False
    if options.prompt_column:
        return True
    column = "prompt" if first.is_file else "text"
    raise AmbiguousData(
        f"{first.source}: this may be prompts to answer, or text to learn",
        {
            f"have each {'line' if first.is_file else 'row'} answered": f"--prompt-column {column}",
            "learn it as text": "--text-column text",
            "learn to answer questions about it": "--for-questions",
        },
    )


def read_unanswered(paths: Paths, options: DataSettings) -> Iterator[Conversation]:
    skipped = Omissions()
    for row in read_prompts(paths, _given(options), {}, skipped):
        if row.prompt:
            messages = only_last_scored([*row.prompt.messages, UNANSWERED])
            yield replace(row.prompt, messages=messages)
        elif row.problem == "the prompt is empty":
            skipped.add("rows with an empty prompt", row.place)
        else:
            raise InputError(f"{row.place}: {row.problem}")
    for sentence in skipped.sentences():
        notice(sentence)


def lacks_answers(paths: Paths, options: DataSettings) -> bool:
    """As `has_only_prompts`, for a scoring function. Text can then only be a list of prompts."""
    options = _with_any_columns(options)
    try:
        first = next(read_examples(paths, options, Omissions()))
    except InputError as refusal:
        _require_only_prompts(paths, options, refusal)
        return True
    return not (isinstance(first, Conversation) or options.text_column)


def read_for_reward(paths: Paths, options: DataSettings) -> list[Example]:
    """With the expected answers, if it has them. Any other column may be meant for the reward."""
    _require_named_prompt(paths, options)
    lenient, skipped = _with_any_columns(options), _SkippedRows()
    try:
        examples = list(read_examples(paths, lenient, skipped))
    except InputError:
        examples = []
    if examples and all(isinstance(example, Conversation) for example in examples):
        if skipped.unanswered:
            with quiet():
                prompts = read_unanswered(paths, lenient)
                examples += (one for one in prompts if one.source in skipped.unanswered)
        for sentence in skipped.sentences():
            notice(sentence)
    elif not (examples := list(read_unanswered(paths, lenient))):
        raise InputError(f"{listed(as_paths(paths))}: holds no prompts")
    assert isinstance(examples[0], Conversation)
    _require_whole_prompt(examples[0], options)
    return examples


class _SkippedRows(Omissions):
    def __init__(self) -> None:
        super().__init__()
        self.unanswered: set[str] = set()  # Their places. A reward can do without an answer.

    def add(self, what: str, place: str) -> None:
        if what == "rows with an empty answer":
            self.unanswered.add(place)
        else:
            super().add(what, place)

    def add_columns(self, columns: list[str], file: str) -> None:
        """None is unused, since the reward gets them all."""


def _with_any_columns(options: DataSettings) -> DataSettings:
    return options.model_copy(update={"ignore_columns": (*options.ignore_columns, "*")})


def _require_named_prompt(paths: Paths, options: DataSettings) -> None:
    """Beside a `target`, training takes the only other column for a classifier's input.

    In a puzzle the target is part of the task, and a model that never sees it cannot learn.
    """
    row = None
    with quiet(), suppress(InputError):  # Reading the rows will say what is wrong with them.
        row = next(read_prompts(paths, _given(options), {}, Omissions()), None)
    if row is None or options.completion_column:
        return
    shape = find_shape(tuple(row.cells), reading_options(options)) or Shape()
    if shape.by_elimination and shape.completion and not label_stem(shape.completion):
        raise goal_or_answer(shape.prompt[0], shape.completion).at(row.place)


def _require_whole_prompt(example: Conversation, options: DataSettings) -> None:
    """A question cannot be answered if its passage or its choices go to the reward alone."""
    row = example.row or {}
    shape = find_shape(tuple(row), PromptSettings.of(**_given(options)))
    if not shape or options.prompt_column or shape.messages or "*" in options.ignore_columns:
        return
    said = [message["content"] for message in example.messages if message["content"]]
    unseen = [
        column
        for column in shape.unused(tuple(row))
        if (is_passage(column) or last_word(column) in _TO_BE_READ)
        and kind_of(column, RowType.ANSWER) is Kind.UNKNOWN
        and not (could_be_answer(column) or is_ignored(column, options))
        and not (is_blank(row[column]) or repeats(row[column], said))
    ]
    if unseen:
        prompt = [column for column in row if column in (*shape.prompt, shape.context, *unseen)]
        raise unseen_by_model(unseen, prompt, options).at(example.source)


def _require_only_prompts(paths: Paths, options: DataSettings, refusal: InputError) -> None:
    """`refusal` is why the data could not be read with answers, which stands if it has some."""
    try:
        row = next(read_prompts(paths, _given(options), {}, Omissions()))
    except StopIteration:
        raise refusal from None
    shape = find_shape(tuple(row.cells), reading_options(options)) or Shape()
    if shape.completion:
        raise refusal
    if options.prompt_column or options.messages_column or "*" in options.ignore_columns:
        return
    unused = (c for c in row.cells if c not in row.columns and not is_ignored(c, options))
    if doubtful := [c for c in unused if kind_of(c, RowType.ANSWER) in (Kind.UNKNOWN, Kind.MARK)]:
        raise as_prompts(doubtful, row.columns, shape, options).at(row.place)


def _given(options: DataSettings) -> dict[str, object]:
    return reading_options(options).model_dump(exclude_defaults=True)
