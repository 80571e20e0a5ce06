"""The same questions, put to a model before, while and after it is tuned."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean

from mlxgpt.data.tokens.packing import Encoded
from mlxgpt.errors import InputError
from mlxgpt.files import read_json, require_format
from mlxgpt.infer import scoring
from mlxgpt.infer.examinee import GENERAL_TOKENS, Ask, Examinee, Reply
from mlxgpt.jobs.corrected import ask_corrected
from mlxgpt.jobs.score_budget import Budget, budget_of, compared_tokenwise, sizes_of
from mlxgpt.notices import notice, quiet
from mlxgpt.runs.corrections import learned_corrections
from mlxgpt.runs.folder import Run
from mlxgpt.scores.general import checked, general_questions
from mlxgpt.scores.loading import LoadedMetric
from mlxgpt.scores.questions import Question, questions_in, stable_sample
from mlxgpt.scores.report import REPORT_FORMAT, Answer, Drift, Report, Row
from mlxgpt.scores.statistics import mean_change
from mlxgpt.scores.summary import summarized
from mlxgpt.scores.tasks import choose_task
from mlxgpt.settings.finetune import FinetuneSettings
from mlxgpt.store.bundle import Bundle
from mlxgpt.tokenizer.base import Tokenizer
from mlxgpt.training.cluster import Cluster
from mlxgpt.training.examiner import OnAnswer
from mlxgpt.training.job import count_evaluations

ANSWER_TOKENS = 64
_OPENING_TOKENS = 12
_EXAMPLES_FOR_LOSS = 8
_MOST_QUESTIONS = 500
_QUESTIONS_WORTH_A_NOTICE = 100
# Answers of these kinds follow a rule, which held-out rows test. Short ones may be mere facts.
_RULES = ("labels", "json", "calls")


@dataclass(frozen=True)
class Trial:
    """What an objective gives its run to be judged on."""

    shown: Question  # For the samples during training.
    held_out: bool  # Otherwise the rest is from the training data.
    questions: Sequence[Question] = ()
    examples: Sequence[Encoded] = ()  # For the loss.
    metrics: Sequence[LoadedMetric] = ()  # By default those that suit the expected answers.
    answer_tokens: int | None = None  # If the model writes freely in training, up to this many.


def choose_trial(tokenizer: Tokenizer, examples: Sequence[Encoded], held_out: bool) -> Trial:
    # A long conversation is several examples.
    chats = {id(one.conversation): one.conversation for one in examples if one.conversation}
    own = [chat for chat in chats.values() if not chat.is_correction]  # Those are asked apart.
    questions = [question for chat in own or chats.values() for question in questions_in(chat)]
    if questions:
        return Trial(questions[0], held_out, questions, examples)
    ids = examples[0].inputs[len(tokenizer.start_ids) :].tolist()
    cut = min(_OPENING_TOKENS, (len(ids) + 1) // 2)
    prompt, rest = map(tokenizer.decode, (ids[:cut], ids[cut : cut + ANSWER_TOKENS]))
    return Trial(Question(prompt, rest), held_out, examples=examples)


class BeforeAfter:
    """A fine-tune's `Examiner`. It asks as many questions as its `Budget` affords."""

    def __init__(
        self, bundle: Bundle, trial: Trial, settings: FinetuneSettings, tokens_per_step: float
    ) -> None:
        self._bundle, self._trial, self._report = bundle, trial, Report()
        tokenizer, architecture = bundle.tokenizer, bundle.network.architecture
        most = max(_MOST_QUESTIONS, settings.eval_answers or 0, settings.final_answers or 0)
        questions = stable_sample(trial.questions, most, settings.seed)
        self._task = choose_task(
            questions or [trial.shown], trial.metrics, bundle.generation.labels
        )
        if trial.answer_tokens:
            self._own = [Ask(q, trial.answer_tokens, may_reason=True) for q in questions]
        else:
            limits = self._task.token_limits(questions, tokenizer, brief=True) if questions else []
            pairs = zip(questions, limits, strict=True)
            self._own = [Ask(q, limit, bool(q.reasoning)) for q, limit in pairs]
        self._general = [
            Ask(question, GENERAL_TOKENS, own_labels=False)
            for question in general_questions(architecture.parameters, bundle.is_chat)
        ]
        self._budget = Budget(
            budget_of(settings, tokens_per_step / Cluster().size, architecture),
            sizes_of(self._own, tokenizer, is_taught=not trial.answer_tokens),
            sizes_of(self._general, tokenizer, is_taught=False),
            count_evaluations(settings),
            bool(self._task.labels),
        )
        # The other objectives have measures of their own.
        can_choose = settings.objective == "sft" and trial.held_out and bool(questions)
        if settings.eval_answers and not can_choose:
            raise InputError("--eval-answers needs held-out conversations, and --objective sft.")
        # Overlap with one reference says less of a long text than its loss does.
        goes_by_loss = self._task.kind == "text" or settings.patience or settings.target_loss
        usual = self._budget.to_choose() if can_choose and not goes_by_loss else 0
        self._settings = settings.with_defaults(eval_answers=usual)
        self.eval_answers = self._settings.eval_answers or 0
        self.chooses_by = self._task.main_metric if self.eval_answers else None
        self.tests_a_rule = self._task.kind in _RULES

    def begin(self, run: Run, on_answer: OnAnswer) -> Report | None:
        own, general = self._counts()
        stored, self._corrections = self._stored(run), learned_corrections(run)
        # A run that is made much longer can afford more questions than it was first asked.
        if stored and stored.drift and own + general <= 2 * len(stored.rows + stored.drift.rows):
            self._report = stored
            return None
        if own + general > _QUESTIONS_WORTH_A_NOTICE:
            notice(f"First the base model answers {own + general:,} questions, for comparison.")
        with quiet():
            model = self._model(on_answer)
            self._report = self._ask_base(model, self._own[:own], self._general[:general])
        return self._report

    def check(self, on_answer: OnAnswer) -> list[float]:
        with quiet():
            answers = self._model(on_answer).answer(self._task, self._own[: self.eval_answers])
        name = self._task.main_metric
        return [answer.scores[name] for answer in answers if name in answer.scores] or [0.0]

    def is_best(self, scores: list[float], highest: list[float], has_lower_loss: bool) -> bool:
        """On a few rows an early peak is mostly luck, so a rule gets the benefit of more steps."""
        if self.tests_a_rule:
            return mean_change(highest, scores).verdict != "worse"
        return (fmean(scores), has_lower_loss) > (fmean(highest), False)

    def conclude(self, on_answer: OnAnswer) -> Report:
        before = self._report
        drift = before.drift or Drift([])
        own, general = self._own[: len(before.rows)], self._general[: len(drift.rows)]
        with quiet():
            model = self._model(on_answer)
            answers, replies, sample = self._ask(model, own, general)
            divergence = model.divergence(drift.reference)
            corrected = ask_corrected(model, self._corrections)
        rows = [
            # Scored again, since a resumed run may have been given another reward.
            ask.row(row.before and self._task.scored(ask.question, row.before), answer)
            for ask, row, answer in zip(own, before.rows, answers, strict=True)
        ]
        general_rows = [
            replace(row, after=checked(ask.question, reply.answer))
            for ask, row, reply in zip(general, drift.rows, replies, strict=True)
        ]
        report = replace(
            before,
            rows=rows,
            drift=replace(drift, rows=general_rows, divergence=divergence),
            sample=before.sample and replace(before.sample, after=sample),
            loss_after=self._training_loss(model),
            corrected=corrected,
        )
        return summarized(report, self._task) if rows else report

    def _counts(self) -> tuple[int, int]:
        own, general = self._budget.for_table(self.eval_answers)
        if (asked := self._settings.final_answers) is not None:
            return min(asked, len(self._own)), min(asked, len(self._general))
        return own, general

    def _stored(self, run: Run) -> Report | None:
        """The file can be made again, so one that is lost, damaged or out of date is no error."""
        found = None
        with suppress(InputError, OSError):
            found = read_json(run.scores_path).get("format")
            stored = Report.read(run.scores_path)
            pairs = (stored.rows, self._own), ((stored.drift or Drift([])).rows, self._general)
            if all(_are_rows_of(rows, asks) for rows, asks in pairs):
                return stored
        if isinstance(found, int):  # A newer one must not be replaced.
            require_format(found, REPORT_FORMAT, run.scores_path)
        return None

    def _ask_base(self, model: Examinee, own: list[Ask], general: list[Ask]) -> Report:
        free = [replace(ask, own_labels=False) for ask in own]  # The base never had the labels.
        answers, replies, sample = self._ask(model, free, general)
        general_rows = [
            ask.row(checked(ask.question, reply.answer))
            for ask, reply in zip(general, replies, strict=True)
        ]
        reference = model.expectations(replies[: compared_tokenwise(len(general))])
        return Report(
            total=len(self._trial.questions),
            rows=list(map(Ask.row, own, answers)),
            drift=Drift(general_rows, reference),
            held_out=self._trial.held_out,
            loss_before=self._training_loss(model),
            sample=next((ask.row(sample) for ask in self._sample(own)), None),
        )

    def _ask(
        self, model: Examinee, own: list[Ask], general: list[Ask]
    ) -> tuple[list[Answer], list[Reply], Answer | None]:
        """All in one batch, since a step costs nearly as much for one row as for several."""
        sample = self._sample(own)
        replies = model.reply([*own, *general, *sample])
        answers = model.scored(self._task, own, replies[: len(own)])
        return answers, replies[len(own) :][: len(general)], replies[-1].answer if sample else None

    def _sample(self, own: list[Ask]) -> list[Ask]:
        """An answer to show: to the user's own prompt, or else if there are no others."""
        if (prompt := self._settings.prompt) is None:
            is_wanted = not own and self._settings.final_answers != 0
            return [Ask(self._trial.shown, ANSWER_TOKENS)] if is_wanted else []
        chat = [{"role": "user", "content": prompt}]
        return [Ask(Question(chat if self._bundle.is_chat else prompt), ANSWER_TOKENS)]

    def _training_loss(self, model: Examinee) -> float | None:
        """Only if nothing is held out: the loop measures the loss on that."""
        examples = self._trial.examples
        if self._trial.held_out or not examples:
            return None
        spread = examples[:: max(len(examples) // _EXAMPLES_FOR_LOSS, 1)][:_EXAMPLES_FOR_LOSS]
        plain = [Encoded(one.inputs, one.targets) for one in spread]
        batches = scoring.batches_of(self._bundle.network, plain)
        return model.compute(lambda network: scoring.evaluate(self._bundle, network, batches)).loss

    def _model(self, on_answer: OnAnswer) -> Examinee:
        return replace(Examinee.of(self._bundle, self._settings.kernels), on_answer=on_answer)


def _are_rows_of(rows: list[Row], asks: list[Ask]) -> bool:
    stored = [(row.question, row.max_tokens, bool(row.before)) for row in rows]
    return stored == [(ask.question.text, ask.max_tokens, True) for ask in asks[: len(rows)]]
