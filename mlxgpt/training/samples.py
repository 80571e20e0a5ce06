"""Text from the model as it learns."""

import time

from mlxgpt.errors import InputError
from mlxgpt.infer.model import Model
from mlxgpt.model.trees import Tensors
from mlxgpt.notices import notice
from mlxgpt.runs.events import Sample
from mlxgpt.training.job import Callback, Job
from mlxgpt.training.state import TrainingState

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
        try:
            text = Model(job.bundle).generate(
                prompt, max_tokens=job.sample_tokens, seed=job.settings.seed
            )
        except InputError as error:  # The prompt is in the record, so every resume would fail too.
            notice(f"No samples are shown: {error}")
            self._emit = None
            return
        self._emit(Sample(step, prompt, text, job.bundle.is_chat))
        self._affordable_at = start + (time.monotonic() - start) / _MOST_SHARE_OF_TIME
