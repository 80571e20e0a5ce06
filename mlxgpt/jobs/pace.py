"""About how long a run will take, from its arithmetic and this machine's measured speed."""

from statistics import fmean

from mlxgpt.architecture import Architecture
from mlxgpt.device import machine
from mlxgpt.device.timing import peak_flop_rate
from mlxgpt.settings.finetune import FinetuneSettings
from mlxgpt.settings.run import RunSettings
from mlxgpt.training.job import Job
from mlxgpt.training.memory import MemoryPlan

_SHARE_OF_PEAK = 0.4  # The rest goes on attention, the optimizer and moving memory.
_SECONDS_PER_BLOCK = {"cpu": 0.004, "cuda": 0.001, "metal": 0.001}  # In a step, however small.
_BESIDE_STEPS = 1.25  # Validation, samples, saving, and a fine-tune's questions.
_STEPS_SAMPLED = 8
_ON_GIVEN_ANSWERS = ("sft", "dpo", "kto")


def training_seconds(
    settings: RunSettings, model: Architecture, memory: MemoryPlan, tokens_per_step: float
) -> float | None:
    """Without any download. None if the run has no fixed length."""
    limits = [60 * settings.minutes] if settings.minutes else []
    if settings.steps:
        # In forward passes: that one, one for the activations' gradients, and one for the weights'.
        passes = 2 + memory.trainable_parameters / memory.parameters
        passes += memory.recomputed_blocks / model.layers
        flop = 2 * passes * model.active_parameters * tokens_per_step
        step = flop / (_SHARE_OF_PEAK * peak_flop_rate())
        limits.append(
            settings.steps * (step + model.layers * _SECONDS_PER_BLOCK[machine.backend()])
        )
    return _BESIDE_STEPS * min(limits) if limits else None


def job_seconds(job: Job, memory: MemoryPlan) -> float | None:
    """Answers that a model has yet to write have no known length, so then only --minutes tells."""
    settings, model = job.settings, job.bundle.network.architecture
    assert isinstance(settings, FinetuneSettings)
    if settings.objective not in _ON_GIVEN_ANSWERS or settings.for_questions:
        return training_seconds(settings.model_copy(update={"steps": None}), model, memory, 0)
    tokens = fmean(job.batches.train(step).inputs.size for step in range(_STEPS_SAMPLED))
    return training_seconds(settings, model, memory, tokens)
