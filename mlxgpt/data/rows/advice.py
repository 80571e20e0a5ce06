"""Error messages for ambiguous columns, with flags to paste for each likely meaning."""

import glob
import shlex
from collections.abc import Mapping, Sequence

from mlxgpt.data.example import AmbiguousData
from mlxgpt.data.rows import columns as known
from mlxgpt.data.rows.columns import is_ignored, label_stem, last_word, names, plain_name, words
from mlxgpt.data.rows.formatted import find_chat_layout
from mlxgpt.data.rows.shapes import Shape, find_column, named_columns
from mlxgpt.data.rows.split_names import read_split_name
from mlxgpt.data.rows.unused_fields import Kind, RowType, is_graded, kind_of, read_mark
from mlxgpt.settings.data import DataSettings

# Words that suggest an answer or an input. They only affect advice, so they may be loose.
_ANSWER_WORDS = names(
    "answer answers correct output response reply completion solution target tgt summary "
    "highlights translation expected ideal gold truth"
)
_INPUT_WORDS = names(
    "instruction prompt question query input problem context passage title subject dialogue "
    "choice choices option options a b c d e sent source src"
)
# These lead to the answer. In a prompt they would give it away.
_EXPLANATIONS = names(
    "explanation rationale justification equation formula calculation derivation working steps"
)
_NAMES_SHOWN = 12
_MOST_NAME_WORDS = 4
_NAME_CHARACTERS = 40
_ANSWERS_OFFERED = 3
_NUMBER_THEM = "with no header, number the columns"


def no_shape(
    columns: tuple[str, ...], options: DataSettings, row: Mapping[str, object] | None = None
) -> AmbiguousData:
    """For columns that fit no shape."""
    values = {column: (row or {}).get(column, "") for column in columns}
    for name in named_columns(options, columns):
        if find_column(name, columns) is None:
            problem = f"there is no column {name!r}; the columns are {_listed(columns)}"
            return AmbiguousData(problem, columns=values)
    if refusal := preference_pairs(columns, row or {}):
        return refusal
    row = row or {}
    if parts := [c for c in row if read_split_name(c).split and isinstance(row[c], list)]:
        return AmbiguousData(
            f"holds several parts of a data set ({_listed(parts)}); save each as a file of rows "
            "with named columns, such as train.csv and test.csv"
        )
    problem = f"cannot tell what to learn from the columns {_listed(columns)}"
    likely = _candidates(columns, options)
    chats = [column for column in likely if _is_formatted(row.get(column))]
    if choices := _as_chats(chats) or _as_pairs(likely, row) | as_plain_text(likely):
        return AmbiguousData(problem, choices, values)
    hint = "name them with --prompt-column and --completion-column, or --text-column"
    return AmbiguousData(problem, columns=values, hint=hint)


def no_header(rows: Sequence[Sequence[str]], options: DataSettings) -> AmbiguousData:
    """For a table whose first row names no known columns. It may not be a header at all."""
    first, *below = rows
    columns = [[row[index] for row in rows if index < len(row)] for index in range(len(first))]
    is_data = any(
        is_graded(cell) or len(cell.split()) > _MOST_NAME_WORDS or (cell and cell in others)
        for cell, *others in columns
    )
    if named_columns(options) or not is_data or any(map(_has_known_role, first)):
        refusal = no_shape(
            tuple(first), options, dict(zip(first, (below or [()])[0], strict=False))
        )
        hint = "; ".join(filter(None, [refusal.hint, f"{_NUMBER_THEM}, as in --prompt-column 1"]))
        return AmbiguousData(refusal.problem, refusal.choices, refusal.columns, hint)
    numbered = {str(number): cell for number, cell in enumerate(first, 1)}
    problem, hint = f"the first row ({_listed(first)}) looks like data", _NUMBER_THEM
    if len(first) == 1:
        return AmbiguousData(
            problem, {"learn each row as plain text": "--text-column 1"}, hint=hint
        )
    if len(first) > 2:
        return AmbiguousData(
            problem, {}, numbered, f"{hint} in --prompt-column and --completion-column"
        )
    # Labels repeat, and texts do not.
    asked, answer = (2, 1) if len(set(columns[0])) < len(set(columns[1])) * 0.8 else (1, 2)
    purpose = f"learn column {answer} ({_listed([first[answer - 1]])}) as the answer"
    return AmbiguousData(
        problem, {purpose: f"--prompt-column {asked} --completion-column {answer}"}, numbered, hint
    )


def transcript(column: str, row: Mapping[str, object], options: DataSettings) -> AmbiguousData:
    """For a column such as `dialogue` that holds plain text."""
    return AmbiguousData(
        f"{column!r} holds plain text, not a list of messages",
        _as_pairs(_candidates(tuple(row), options), row) | as_plain_text([column]),
    )


def left_out(
    doubtful: Sequence[str], shape: Shape, row: Mapping[str, object], options: DataSettings
) -> AmbiguousData:
    """For unused columns that could be part of the task."""
    in_play = list(filter({*doubtful, *shape.columns}.__contains__, row))
    if shape.messages:
        choices = _around_messages(shape.messages, doubtful)
    else:
        has_media = any(word in known.MEDIA for column in doubtful for word in words(column))
        choices = {} if has_media else _as_pairs(in_play, row, shape)
        if shape.text or shape.classifies:
            choices |= as_plain_text([shape.text] if shape.text else in_play)
    prompt_is_speaker = any(plain_name(column) in known.SPEAKERS for column in shape.prompt)
    # In `user,message,reply`, leaving `message` out would make the user's name the prompt.
    if not (prompt_is_speaker and any(map(could_be_input, doubtful))):
        choices |= ignoring(doubtful, options)
    noun = "columns" if len(doubtful) > 1 else "column"
    problem = f"the {noun} {_listed(doubtful)} could change what is learned, and would be left out"
    return AmbiguousData(problem, choices)


def tells_apart(
    tags: Sequence[str], shape: Shape, columns: Sequence[str], options: DataSettings
) -> AmbiguousData:
    """For unused columns in which alone some rows' prompts differ."""
    problem = f"the same prompt has different answers in rows that differ in {_listed(tags)}"
    prompt = [column for column in columns if column in (*shape.prompt, shape.context, *tags)]
    if shape.completion:
        choices = _pair("make that part of the prompt", prompt, shape.completion)
    else:
        choices = {f"make {tags[0]!r} the system message": _flag("system-column", tags[0])}
    return AmbiguousData(problem, choices | ignoring(tags, options))


def as_prompts(
    doubtful: Sequence[str], used: Sequence[str], shape: Shape, options: DataSettings
) -> AmbiguousData:
    """For unused columns beside a prompt that has no answer."""
    answers = [column for column in doubtful if could_be_answer(column)]
    choices = {}
    if answers:  # In the prompt, it would be given away.
        inputs = [] if shape.messages else list(filter(could_be_input, doubtful))
        purpose = f"take {answers[0]!r} as the answer"
        choices = _pair(purpose, [*used, *inputs], answers[0])
    elif not shape.messages:
        choices = _as_prompt("make them all the prompt", [*used, *doubtful])
    problem = f"{_listed(doubtful)} could be part of the task, and would be left out of the prompt"
    return AmbiguousData(problem, choices | ignoring(doubtful, options))


def unseen_by_model(
    unseen: Sequence[str], prompt: Sequence[str], options: DataSettings
) -> AmbiguousData:
    """For columns that a reward would get, and that may belong in the prompt."""
    them = "them" if len(unseen) > 1 else "it"
    return AmbiguousData(
        f"{_listed(unseen)} could be part of the task, and the model would not see {them}",
        _as_prompt(f"put {them} in the prompt", prompt)
        | ignoring(unseen, options, f"give {them} to your function alone"),
    )


def goal_or_answer(given: str, target: str) -> AmbiguousData:
    """For a reward's rows such as `nums,target`, where no column is named as a prompt."""
    return AmbiguousData(
        f"no column holds a prompt, and {target!r:.40} could be a goal that the model must see, or "
        "the answer. Add a column named `prompt` that states each task in words",
        _as_prompt("show it both columns instead, with the rules in --system", [given, target])
        | _as_prompt(f"keep {target!r:.40} from it, as the expected answer", [given]),
    )


def _as_prompt(purpose: str, columns: Sequence[str]) -> dict[str, str]:
    joined = ",".join(column.replace(",", "") for column in columns)
    return {purpose: _flag("prompt-column", joined)} if _can_be_typed(columns) else {}


def class_or_mark(
    column: str, row: Mapping[str, object], shape: Shape, options: DataSettings
) -> AmbiguousData:
    """For a `label` of 0 beside an answer."""
    choices = ignoring([column], options, "learn every row")
    if not read_mark(column, 0):
        choices["skip the rows with 0"] = _flag("weight-column", column)
        choices["take 0 as a thumbs down and 1 as a thumbs up"] = _flag("feedback-column", column)
    if shape.completion and label_stem(column):
        both = [*shape.prompt, *filter(None, [shape.context]), shape.completion]
        choices |= _pair(f"learn {column!r} as the answer", both, column)
    problem = f"{column!r} is {row[column]!s:.40}, which may be a class or may mark a bad answer"
    return AmbiguousData(problem, choices)


def list_answer(column: str, items: Sequence[object]) -> AmbiguousData:
    choices = {
        "learn the first item, if each is a right answer": "--list-answers first",
        "learn them all, joined with commas": "--list-answers joined",
    }
    are_texts = not any(isinstance(item, dict | list) for item in items)
    as_json = {"learn the list as JSON": "--list-answers json"}
    return AmbiguousData(
        f"{column!r} holds a list, not text", (choices if are_texts else {}) | as_json
    )


def labelled_rows_only(shape: Shape) -> dict[str, str]:
    return _pair("skip the others", shape.prompt, shape.completion or "")


def unclear_mark(
    marks: Sequence[str], value: object, what: str, options: DataSettings
) -> AmbiguousData:
    """For weights and ratings. `value` is that of the first."""
    return AmbiguousData(
        f"{what} has {_listed(marks[:1])} set to {value!r:.40}, but an answer is learned in full "
        "or not at all; mark each one true or false, or remove the poor ones",
        ignoring(marks, options, "learn them all alike"),
    )


def ignoring(fields: Sequence[str], options: DataSettings, purpose: str = "") -> dict[str, str]:
    """The choice of leaving these out, along with those that already are."""
    patterns = [glob.escape(name).replace(",", "?") for name in fields]
    if not _can_be_typed(fields):
        patterns = ["*"]
    purpose = purpose or f"leave {'them' if len(fields) > 1 else 'it'} out"
    return {purpose: _flag("ignore-columns", ",".join([*options.ignore_columns, *patterns]))}


def could_be_answer(column: str) -> bool:
    return bool(label_stem(column)) or (
        last_word(column) in _ANSWER_WORDS or words(column)[:1] in [("answer",), ("correct",)]
    )


def could_be_input(column: str) -> bool:
    if last_word(column) in ("choices", "options"):
        return True
    fits = known.is_passage(column) or any(word in _INPUT_WORDS for word in words(column))
    return fits and not could_be_answer(column)


def _candidates(columns: tuple[str, ...], options: DataSettings) -> list[str]:
    """The columns that could be a prompt or an answer."""
    kinds = {c: kind_of(c, RowType.LABEL) for c in columns if not is_ignored(c, options)}
    likely = [column for column, kind in kinds.items() if kind is Kind.UNKNOWN]
    return likely if len(likely) > 1 else [c for c in kinds if kinds[c] is not Kind.BOOKKEEPING]


def _has_known_role(column: str) -> bool:
    is_name = len(column.split()) <= 2 and len(column) > 1
    return is_name and (could_be_input(column) or could_be_answer(column))


def _is_formatted(value: object) -> bool:
    return isinstance(value, str) and find_chat_layout(value) is not None


def _as_chats(columns: Sequence[str]) -> dict[str, str]:
    return {f"learn the chats in {c!r}": _flag("messages-column", c) for c in columns[:1]}


def _without(columns: Sequence[str], taken: Sequence[str]) -> list[str]:
    unwanted = set(taken)
    return [column for column in columns if column not in unwanted]


def _as_pairs(
    columns: Sequence[str], row: Mapping[str, object], shape: Shape | None = None
) -> dict[str, str]:
    """A choice for each column that could be the answer.

    A column whose name does not show it to be an input may give the answer away, or be unknown
    when the model is used. It is put in a prompt only by a choice that says so.
    """
    shape = shape or Shape()
    found_unnamed = (*known.SYSTEM, *known.TOOLS, "history")
    explanation = next((c for c in columns if last_word(c) in _EXPLANATIONS), None)
    columns = [
        column
        for column in columns
        if plain_name(column) not in found_unnamed
        and not (known.is_reasoning(column) or column in (explanation, shape.weight))
    ]
    if any(map(could_be_input, columns)):
        columns = [column for column in columns if plain_name(column) not in known.SPEAKERS]
    answers = [c for c in columns if c == shape.completion or could_be_answer(c)]
    rest = _without(columns, answers)
    inputs = [c for c in rest if c in shape.prompt or could_be_input(c)]
    others = _without(rest, inputs)
    if not answers:
        if len(others) > 2 or any(isinstance(row.get(c), dict | list) for c in others[:-1]):
            return {}  # They could be a quiz's options or a dozen languages: a guess would mislead.
        answers, others = (others, []) if inputs else (others[-1:], others[:-1])
    if not inputs:
        inputs, others = (others, []) if len(others) <= 2 else ([], [])
    if not (inputs and answers):
        return {}
    answers = sorted(answers, key=lambda column: column != shape.completion)[:_ANSWERS_OFFERED]
    if label_stem(answers[0]):  # Beside a label, numbers and objects are usually more annotations.
        others = [c for c in others if not (is_graded(row.get(c)) or isinstance(row.get(c), dict))]

    choices: dict[str, str] = {}
    # With only unknown columns in doubt, this choice would be the same as ignoring them.
    if not (others and inputs == list(shape.prompt) and answers == [shape.completion]):
        for answer in answers:
            choices |= _pair(f"learn {answer!r} as the answer", inputs, answer, explanation)
    if others := others + [column for column in answers[1:] if label_stem(column)]:
        purpose = f"learn {answers[0]!r}, if you will give {_listed(others)} with every prompt"
        prompt = [column for column in columns if column in inputs or column in others]
        choices |= _pair(purpose, prompt, answers[0], explanation)
    return choices


def _pair(
    purpose: str, prompt: Sequence[str], answer: str, reasoning: str | None = None
) -> dict[str, str]:
    if not _can_be_typed([*prompt, answer]):
        return {}
    asked = _flag("prompt-column", ",".join(column.replace(",", "") for column in prompt))
    reasoned = f" {_flag('reasoning-column', reasoning)}" if reasoning else ""
    return {purpose: f"{asked} {_flag('completion-column', answer)}{reasoned}"}


def as_plain_text(columns: Sequence[str]) -> dict[str, str]:
    texts = [column for column in columns if known.is_passage(column) or len(columns) == 1]
    if not texts or not _can_be_typed(texts[:1]):
        return {}
    return {f"learn {texts[0]!r} as plain text": _flag("text-column", texts[0])}


def _around_messages(messages: str, doubtful: Sequence[str]) -> dict[str, str]:
    choices = {}
    for column in doubtful[:_ANSWERS_OFFERED]:
        if known.is_reasoning(column):
            choices[f"learn {column!r} as reasoning"] = _flag("reasoning-column", column)
        elif could_be_answer(column):
            flags = f"{_flag('prompt-column', messages)} {_flag('completion-column', column)}"
            choices[f"learn {column!r} as the answer"] = flags
        elif could_be_input(column):
            choices[f"make {column!r} the system message"] = _flag("system-column", column)
    return choices


def preference_pairs(columns: tuple[str, ...], row: Mapping[str, object]) -> AmbiguousData | None:
    def having(*wanted: str) -> list[str]:
        found = (c for c in columns if any(word in wanted for word in words(c)))
        return sorted(found, key=len)

    worse = having("rejected", "dispreferred", "non")
    better = [c for c in having("chosen", "preferred") if "non" not in words(c)]
    if not worse or not better or read_mark("chosen", row.get(better[0])) is not None:
        return None
    problem = f"{better[0]!r} and {worse[0]!r} may be a better and a worse answer"
    prompt = next((c for c in columns if plain_name(c) in known.PROMPT + known.MESSAGES), None)
    if prompt and isinstance(row.get(prompt), dict):
        return AmbiguousData(f"{problem}; save the better ones as `messages`")
    if prompt:
        flags = f"{_flag('prompt-column', prompt)} {_flag('completion-column', better[0])}"
    else:
        value = row.get(better[0])
        is_text = isinstance(value, str) and not (value.startswith("[{") or _is_formatted(value))
        flags = _flag("text-column" if is_text else "messages-column", better[0])
    choices = {"learn the better answers alone": flags}
    if "--text-column" not in flags:
        choices["learn to prefer them"] = f"{flags} {_flag('rejected-column', worse[0])}"
    return AmbiguousData(problem, choices)


def _can_be_typed(columns: Sequence[str]) -> bool:
    return len(columns) <= _NAMES_SHOWN and all(
        len(column) <= _NAME_CHARACTERS and column.isprintable() and "`" not in column
        for column in columns
    )


def _flag(name: str, value: str) -> str:
    return f"--{name}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"


def _listed(columns: Sequence[str]) -> str:
    shown = [repr(column[:_NAME_CHARACTERS]) for column in columns[:_NAMES_SHOWN] if column]
    return ", ".join(shown) + ", …" * (len(columns) > _NAMES_SHOWN) or "none"
