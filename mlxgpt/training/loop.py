"""The one training loop, and the samples that it shows."""

import math
import operator
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import fmean

import mlx.core as mx

from mlxgpt import metal
from mlxgpt.device import machine
from mlxgpt.errors import InputError
from mlxgpt.infer.api import Model
from mlxgpt.model.network import Tensors
from mlxgpt.notices import notice
from mlxgpt.runs import events
from mlxgpt.runs.events import Reason, Sample
from mlxgpt.runs.folder import Run
from mlxgpt.scores.loading import MetricError
from mlxgpt.scores.replies import calls_as_text
from mlxgpt.scores.report import Report
from mlxgpt.terminal import format_count
from mlxgpt.training import schedule
from mlxgpt.training.checkpointer import Checkpointer
from mlxgpt.training.cluster import Cluster
from mlxgpt.training.control import POLL_SECONDS, Control, Requests
from mlxgpt.training.examiner import Sittings
from mlxgpt.training.job import (
    EVALUATIONS,
    STEPS_BETWEEN_EVALUATIONS,
    Callback,
    Job,
    steps_per_evaluation,
)
from mlxgpt.training.memory import MemoryPlan
from mlxgpt.training.meter import Meter, StartedStep, diverged
from mlxgpt.training.state import TrainingState
from mlxgpt.training.step import StepAbandoned, Stepper
from mlxgpt.training.validation import Score, Scorer, Validator, sample_stride

_HELD_OUT_TOKENS_WORTH_A_NOTICE = 500_000
_SECONDS_TO_FIRST_SAVE = 20
_SECONDS_BETWEEN_SAVES = 600


class Loop:
    def __init__(
        self,
        job: Job,
        run: Run,
        plan: MemoryPlan,
        cluster: Cluster,
        control: Control,
        emit: Callback,
    ) -> None:
        self._job, self._settings, self._control, self._emit = job, job.settings, control, emit
        gives_up = partial(control.must_stop, patient=True)
        self._scores_path, self._leads = run.scores_path, cluster.leads
        self._sittings = job.examiner and Sittings(job.examiner, cluster, control)
        # Before the stepper takes the base's weights over.
        base_report = self._sittings.begin(run) if self._sittings else None
        self.report = Report()
        self._stepper = Stepper(
            job.bundle.network,
            job.objective,
            job.settings,
            plan,
            cluster,
            job.rate_scales,
            gives_up,
        )
        state = self._stepper.state
        self._checkpointer = Checkpointer(run, state, cluster, job.keeps_best)
        self.position = at = self._checkpointer.restore()
        if base_report:  # Only now, so that a run which is refused stays as it was.
            base_report.write(run.scores_path)
        self._samples = SampleWriter(job, state, emit if cluster.leads else None)
        if not at.validation_stride:
            between = steps_per_evaluation(job.settings) * math.prod(job.batches.largest_shape)
            at.validation_stride = sample_stride(job.batches.validation(), between)
            at.samples_rows = True
        scorer = Scorer(job.objective, state, self._stepper.micro_batcher, cluster)
        self._validator = Validator(
            scorer, job.batches, at.validation_stride, at.samples_rows, gives_up
        )
        self._meter = Meter(at.tokens, at.seconds, self._fraction())
        self._next_save = at.seconds + _SECONDS_TO_FIRST_SAVE

    def run(self) -> events.Finished:
        try:
            return self._run()
        except MetricError:  # The user's reward failed, so the weights are still sound.
            self._save()
            raise

    def _run(self) -> events.Finished:
        at = self.position
        if self._job.measures_baseline and at.step == 0 and self._validator:
            self._measure_baseline()
        if at.evaluated_step < at.step and (self._is_done() or self._evaluation_is_due()):
            self._evaluate()  # A stop cut it short.
            self._save()
        reason = self._is_on_target() or self._has_no_gain() or self._is_done()
        if reason is None and self._control.must_stop():
            reason = "stopped"
        while reason is None:
            with suppress(StepAbandoned):
                self._take_step()
            reason = self._between_steps()
        score = {} if reason == "stopped" else dict(self._conclude() or {})
        loss, _ = score.pop("loss", None), score.pop("accuracy", None)
        metrics = {k: v for k, v in score.items() if not k.startswith(events.ANSWER_PREFIX)}
        if (self._validator and loss is None) or (
            reason != "stopped" and not self._examine(loss, metrics)
        ):
            reason = "stopped"
        return events.Finished(
            step=at.step,
            reason=reason,
            tokens=self._meter.tokens,
            val_loss=loss,
            best_step=self._checkpointer.best_step(at),
            train_seconds=self._meter.seconds,
            peak_memory_bytes=mx.get_peak_memory(),
            device=machine.device_name(),
            kernels=metal.kernels_used(),
            compile_seconds=self._meter.compile_seconds,
            computed_tokens=at.computed_tokens,
            metrics=metrics,
        )

    def _take_step(self) -> None:
        at, objective = self.position, self._job.objective
        self._meter.start_clock()
        batch = objective.prepare(self._job.batches.train(at.step), at.step)
        rate = schedule.learning_rate(self._settings, at.step, self._fraction())
        loss, norm, metrics = self._stepper.advance(batch, at.step, rate)
        at.step += 1
        at.computed_tokens += batch.inputs.size
        figures: dict[str, mx.array | float] = {**metrics, **objective.figures}
        self._meter.add(StartedStep(at.step, batch.tokens, rate, loss, norm, figures))
        self._report()

    def _between_steps(self) -> Reason | None:
        at, every = self.position, self._settings.save_every
        requests = self._requests()
        reason = self._is_done()
        if at.evaluated_step < at.step and (reason or self._evaluation_is_due()):
            reason = self._evaluate() or reason
            requests = self._requests()  # One may have come meanwhile.
            self._save()
            if reason is None and not requests.stop:
                self._samples.show_if_cheap(at.step)
        elif requests.save or at.seconds >= self._next_save or (every and at.step % every == 0):
            self._save()
        if requests.pause and reason is None:
            requests = self._wait_while_paused(requests)
        if requests.stop and reason is None:
            self._save()
            return "stopped"
        return reason

    def _wait_while_paused(self, requests: Requests) -> Requests:
        self._save()
        self._emit(events.Paused(self.position.step, True))
        while requests.pause and not requests.stop:
            time.sleep(POLL_SECONDS)
            requests = self._requests()
        self._emit(events.Paused(self.position.step, False))
        return requests

    def _evaluate(self) -> Reason | None:
        at = self.position
        self._settle()
        score = self._validator.sample() if self._validator else {}
        if score and not math.isfinite(score["loss"]):
            raise diverged(at.step)
        if score is None or (answers := self._check_answers()) is None:
            return "stopped"
        at.evaluated_step, at.evaluated_seconds = at.step, at.seconds
        if not score:
            return None
        metric, best = self._job.objective.best_by
        is_better = operator.lt if best == "min" else operator.gt
        improved = at.best_score is None or is_better(score[metric], at.best_score[metric])
        if answers and (examiner := self._job.examiner):
            highest = at.highest_answers
            improved = not highest or examiner.is_best(answers, highest, improved)
            at.highest_answers = max(answers, highest or answers, key=fmean)
            score = score | {f"{events.ANSWER_PREFIX}{examiner.chooses_by}": fmean(answers)}
        at.evaluations_since_best = 0 if improved else at.evaluations_since_best + 1
        if improved:
            at.best_step, at.best_score = at.step, score
        self._emit_validation(score, improved)
        return self._is_on_target() or self._has_no_gain()

    def _check_answers(self) -> list[float] | None:
        """Empty unless they choose the checkpoint, and None if a stop cuts them short."""
        if not (self._sittings and self._job.examiner and self._job.examiner.chooses_by):
            return []
        state = self._stepper.state
        state.lend(state.for_inference(None))  # Until the next step.
        return self._sittings.check()

    def _examine(self, loss: float | None, metrics: Score) -> bool:
        """Stores the closing report. False if a stop cuts it short."""
        if not (self._sittings and self._leads):
            return True
        if (report := self._sittings.conclude()) is None:
            return False
        at, job = self.position, self._job
        if loss is not None:
            report = replace(report, loss_before=at.loss_before, loss_after=loss, metrics=metrics)
        by_answers = bool(at.highest_answers) or job.objective.best_by[0] == events.REWARD
        chose = job.keeps_best and by_answers and at.best_step is not None
        self.report = replace(report, step=at.step, chose_checkpoint=chose)
        self.report.write(self._scores_path)
        return True

    def _is_on_target(self) -> Reason | None:
        """Judged from the position alone, so that a resumed run comes to the same verdict."""
        at, target = self.position, self._settings.target_loss
        if not (target and at.best_score and at.best_step == at.step):
            return None
        loss = self._whole_loss(at.best_score) if at.best_score["loss"] <= target else None
        return "target" if loss is not None and loss <= target else None

    def _measure_baseline(self) -> None:
        if score := self._validator.sample():
            self._emit_validation(score, best=False)
            self.position.loss_before = self._whole_loss(score)

    def _whole_loss(self, sample: Score | None) -> float | None:
        """None if a stop cuts the scoring short."""
        score = self._validator.whole(sample, None)
        return None if score is None else score["loss"]

    def _emit_validation(self, score: Score, best: bool) -> None:
        others = dict(score)
        loss, accuracy = others.pop("loss"), others.pop("accuracy")
        sampled = self._validator.is_sampled
        self._emit(events.Validation(self.position.step, loss, accuracy, best, sampled, others))

    def _conclude(self) -> Score | None:
        """Shows and scores the weights that the run will load, and leaves them in the network."""
        at, state = self.position, self._stepper.state
        weights = self._checkpointer.loaded_weights(at)
        loaded_step = self._checkpointer.best_step(at)
        self._samples.show(loaded_step or at.step, weights)
        score = self._final_score(loaded_step, weights) if self._validator else None
        state.lend(state.for_inference(weights))
        return score

    def _final_score(self, loaded_step: int | None, weights: Tensors | None) -> Score | None:
        at, tokens = self.position, self._validator.rough_tokens
        if tokens > max(self._meter.tokens, _HELD_OUT_TOKENS_WORTH_A_NOTICE):
            notice(
                f"The model is saved. Scoring about {format_count(tokens)} held-out tokens may "
                "take longer than training did."
            )
        known = at.best_score if loaded_step == at.best_step else None
        return self._validator.whole(known, weights)

    def _save(self) -> None:
        at = self.position
        self._settle()
        self._next_save = at.seconds + _SECONDS_BETWEEN_SAVES
        if self._checkpointer.save(at.model_copy(update={"tokens": self._meter.tokens})):
            self._emit(events.Saved(at.step))

    def _settle(self) -> None:
        self._meter.stop_clock()
        self._report()

    def _report(self) -> None:
        if progress := self._meter.report(partial(schedule.fraction_done, self._settings)):
            self._emit(progress)

    def _requests(self) -> Requests:
        requests = self._control.requests(self._meter.seconds)
        self.position.seconds = requests.seconds
        return requests

    def _fraction(self) -> float:
        return schedule.fraction_done(self._settings, self.position.step, self.position.seconds)

    def _is_done(self) -> Reason | None:
        return "done" if self._fraction() >= 1 else None

    def _has_no_gain(self) -> Reason | None:
        patience = self._settings.patience
        return "no_gain" if patience and self.position.evaluations_since_best >= patience else None

    def _evaluation_is_due(self) -> bool:
        at, settings = self.position, self._settings
        if settings.minutes and not settings.eval_every:
            if at.seconds - at.evaluated_seconds >= 60 * settings.minutes / EVALUATIONS:
                return True
            if not settings.steps:
                return at.step - at.evaluated_step >= STEPS_BETWEEN_EVALUATIONS[1]
        return at.step % steps_per_evaluation(settings) == 0


_MOST_SHARE_OF_TIME = 0.03


class SampleWriter:
    """With no callback it does nothing."""

    def __init__(self, job: Job, state: TrainingState, emit: Callback | None) -> None:
        self._job, self._state, self._emit = job, state, emit
        self._affordable_at = 0.0

    def show_if_cheap(self, step: int) -> None:
        if self._job.settings.prompt is not None or time.monotonic() >= self._affordable_at:
            self.show(step)

    def show(self, step: int, weights: Tensors | None = None) -> None:
        job, start = self._job, time.monotonic()
        if self._emit is None:
            return
        self._state.lend(self._state.for_inference(weights))  # Until the next step.
        prompt = job.sample_prompt if job.settings.prompt is None else job.settings.prompt
        chat = job.sample_chat if job.settings.prompt is None else None
        try:
            done = Model(job.bundle).complete(
                chat.messages if chat else prompt,
                tools=chat and chat.tools,
                max_tokens=job.sample_tokens,
                seed=job.settings.seed,
            )
        except InputError as error:  # The prompt is in the record, so every resume would fail too.
            notice(f"No samples are shown: {error}")
            self._emit = None
            return
        calls = [call["function"] for call in done.tool_calls if chat and chat.tools]
        # A short sample may end before the reasoning does.
        text = calls_as_text(calls) if calls else done.answer or done.reasoning
        self._emit(Sample(step, prompt, text, job.bundle.is_chat))
        self._affordable_at = start + (time.monotonic() - start) / _MOST_SHARE_OF_TIME
