"""GRPO: the model answers each prompt several times, and learns from a reward on the answers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlxgpt.data.example import Conversation
from mlxgpt.data.splits import split_paths
from mlxgpt.data.unanswered import has_only_prompts, read_for_reward
from mlxgpt.device import machine
from mlxgpt.errors import InputError
from mlxgpt.infer.likelihoods import continuation
from mlxgpt.jobs.before_after import Trial
from mlxgpt.jobs.layout import ROW_TOKENS, row_multiple
from mlxgpt.jobs.objectives import by_prompt
from mlxgpt.jobs.objectives.recipe import Course, Material, Recipe, Setup, require_usable
from mlxgpt.scores.metrics import exact_match
from mlxgpt.scores.questions import Question, questions_in
from mlxgpt.scores.rewards import Reward
from mlxgpt.scores.tasks import choose_task
from mlxgpt.settings.finetune import FinetuneSettings, is_users_code
from mlxgpt.store.bundle import Bundle
from mlxgpt.training.policy import GRPO
from mlxgpt.training.prompt_batches import PromptBatches
from mlxgpt.training.rollouts import Prompt

_GROUP_SIZE = 8
_ANSWER_TOKENS = 256
_REASONING_TOKENS = 1024
_MOST_HELD_OUT = 200
_EVALUATIONS = 4
_STEPS = 60, 400  # The fewest and the most. Each step is slow, since it has to write its answers.
_RATE_SHARE = 0.15  # Of the rate for supervised tuning.
_LEAST_ROW_TOKENS = 512


def read(paths: Sequence[Path], settings: FinetuneSettings) -> Material:
    if not settings.reward:
        raise InputError(
            "--objective grpo needs a way to score answers: give --reward with a metric, such as "
            "final_number, or with a function of your own as FILE.py:FUNCTION."
        )
    for name in ("label_smoothing", "target_loss"):
        if getattr(settings, name):
            raise InputError(f"--{name.replace('_', '-')} does not apply to --objective grpo.")
    train, valid = parts = split_paths(paths, settings)
    if is_users_code(settings.reward) or not Reward.load(settings.reward).needs_expected:
        held_out = read_for_reward(valid, settings) if valid else []
        return Material(read_for_reward(train, settings), held_out)
    try:
        material = Material.of_parts(parts, settings)
    except InputError:
        if not has_only_prompts(train, settings):
            raise
    else:
        if all(isinstance(one, Conversation) for one in material.train + material.held_out):
            return material
    raise InputError(
        f"--reward {settings.reward} compares each answer with the expected one, and the data has "
        "none. Add a column of answers, or give a reward of your own as FILE.py:FUNCTION."
    )


def build(setup: Setup) -> Course:
    bundle, material, notes = setup.bundle, setup.material, list[str]()
    settings = setup.settings.with_defaults(group_size=_GROUP_SIZE)
    chats = (
        [one for one in part if isinstance(one, Conversation)]
        for part in (material.train, material.held_out)
    )
    *parts, settings = by_prompt.split(next(chats), next(chats), settings, _MOST_HELD_OUT, notes)
    train, held_out = ([last for chat in part for last in _last_question(chat)] for part in parts)
    if not settings.answer_tokens:
        settings = settings.with_defaults(answer_tokens=_answer_tokens(setup, train))

    limit = settings.max_length or bundle.network.architecture.context
    asked = [[(q, _prompt(q, bundle, settings, limit)) for q in part] for part in (train, held_out)]
    fitting = [[pair for pair in part if pair[1].answer_tokens > 0] for part in asked]
    if left_out := len(train) + len(held_out) - sum(map(len, fitting)):
        notes.append(f"Prompts that leave no room for an answer in {limit:,} tokens: {left_out:,}.")
    train, held_out = ([question for question, _ in part] for part in fitting)
    prompts = [prompt for part in fitting for _, prompt in part]
    encoded = [continuation([*prompt.ids, bundle.tokenizer.end_id], 1) for prompt in prompts]
    require_usable(bundle, settings, encoded[: len(train)], encoded[len(train) :], notes)

    settings = settings.with_defaults(batch_size=4 if len(train) < 2000 else 8)
    batches = lay_out_prompts(bundle, prompts, len(train), settings)
    if not (settings.steps or settings.epochs or settings.minutes):
        fewest, most = _STEPS
        settings = settings.with_defaults(steps=min(max(batches.steps_per_epoch, fewest), most))
    if not settings.patience:  # Choosing by a few held-out rewards would flatter the closing table.
        settings = settings.with_defaults(default_checkpoint="latest")
    evaluations = _EVALUATIONS if held_out else 0
    settings = by_prompt.with_schedule(
        setup, settings, batches, len(train), evaluations, _RATE_SHARE
    )

    summary = (
        f"GRPO on {len(train):,} prompts, {len(held_out) or 'none'} held out, with "
        f"{settings.group_size} answers of up to {settings.answer_tokens:,} tokens to each"
    )
    scored = held_out or train
    metrics = [setup.reward] if setup.reward else []
    trial = Trial(scored[0], bool(held_out), scored, (), metrics, settings.answer_tokens)
    objective = GRPO(bundle, train + held_out, batches, setup.reward, settings.seed)
    return Course(settings, batches, objective, summary, trial, notes)


def lay_out_prompts(
    bundle: Bundle, prompts: Sequence[Prompt], trained: int, settings: FinetuneSettings
) -> PromptBatches:
    row_tokens = max(ROW_TOKENS[machine.backend()], _LEAST_ROW_TOKENS)
    return PromptBatches(bundle, prompts, trained, settings, row_tokens, row_multiple())


def _last_question(chat: Conversation) -> list[Question]:
    return list(questions_in(chat))[-1:]


def _answer_tokens(setup: Setup, questions: Sequence[Question]) -> int:
    """Room for the expected answers, and for working them out unless that would be wrong."""
    tokenizer, name = setup.bundle.tokenizer, setup.settings.reward or ""
    room = _REASONING_TOKENS * setup.bundle.reasons
    if not any(question.expected for question in questions):
        return room + _ANSWER_TOKENS
    is_exact = not is_users_code(name) and Reward.load(name).function is exact_match
    task = choose_task(questions, [Reward.load("contains")])  # Any that needs no labels.
    if is_exact:
        task = replace(task, kind="short")
    return room + max(task.token_limits(questions, tokenizer, brief=is_exact))


def _prompt(question: Question, bundle: Bundle, settings: FinetuneSettings, limit: int) -> Prompt:
    assert not isinstance(question.prompt, str)
    try:
        ids = bundle.tokenizer.encode_chat(question.prompt, tools=question.tools)
    except InputError as error:
        raise InputError(f"{question.source}: {error}") from None
    return Prompt(ids, min(settings.answer_tokens or 0, limit - len(ids)))


RECIPE = Recipe(build, read)
