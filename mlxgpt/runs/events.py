"""What a run reports, to its callback and to its event file."""

from dataclasses import dataclass, field
from typing import Literal

Reason = Literal["done", "target", "no_gain", "stopped"]  # Why a run finished.
ANSWER_PREFIX = "answer_"  # Marks a score of generated answers among a validation's `metrics`.
REWARD = "reward"  # Among the `metrics` of a run that learns from one. It says more than the loss.


@dataclass(frozen=True, slots=True)
class Started:
    """A first start or a resume. Earlier events past `step` belong to lost work."""

    step: int
    total_steps: int | None  # None while only a time budget is known.
    description: str
    parameters: int
    trainable_parameters: int
    estimated_memory_bytes: int
    memory_limit_bytes: int
    device: str


@dataclass(frozen=True, slots=True)
class Progress:
    step: int
    loss: float
    learning_rate: float
    grad_norm: float
    tokens: int  # Since the run began.
    tokens_per_second: float
    memory_bytes: int  # The most that arrays have taken so far.
    fraction: float
    seconds: float  # Spent in training steps since the run began.
    seconds_left: float
    metrics: dict[str, float] = field(default_factory=dict)  # Any more that its objective has.


@dataclass(frozen=True, slots=True)
class Validation:
    step: int
    loss: float
    accuracy: float  # The share of tokens that were the model's first choice; see `accuracy_name`.
    best: bool
    sampled: bool = False  # Scored on a fixed sample of the held-out data, and not on all of it.
    metrics: dict[str, float] = field(default_factory=dict)  # Any more that its objective has.

    @property
    def source(self) -> str:
        """The label for these figures."""
        return "validation sample" if self.sampled else "validation"

    @property
    def main_figure(self) -> float:
        """The reward, if the run learns from one, and else the loss."""
        return self.metrics.get(REWARD, self.loss)

    @property
    def accuracy_name(self) -> str:
        """`accuracy` may instead be how often the model agrees with a judgement or a teacher, or
        ends its answer within the limit."""
        if REWARD in self.metrics:
            return "finished answers"
        if "teacher_agreement" in self.metrics:
            return "teacher agreement"
        return "preference accuracy" if "preference_accuracy" in self.metrics else "token accuracy"


@dataclass(frozen=True, slots=True)
class Sample:
    step: int
    prompt: str
    text: str
    is_answer: bool = False  # Otherwise the text continues the prompt.


@dataclass(frozen=True, slots=True)
class Saved:
    step: int


@dataclass(frozen=True, slots=True)
class Notice:
    step: int
    text: str


@dataclass(frozen=True, slots=True)
class Paused:
    step: int
    paused: bool


@dataclass(frozen=True, slots=True)
class Finished:
    step: int
    reason: Reason
    tokens: int
    val_loss: float | None  # Over all held-out data, for the weights that the run now loads.
    best_step: int | None
    train_seconds: float
    peak_memory_bytes: int
    device: str
    kernels: dict[str, str] = field(default_factory=dict)
    compile_seconds: float = 0.0
    computed_tokens: int = 0
    metrics: dict[str, float] = field(default_factory=dict)  # Any more, measured as `val_loss` is.


@dataclass(frozen=True, slots=True)
class Failed:
    step: int
    message: str


Event = Started | Progress | Validation | Sample | Saved | Notice | Paused | Finished | Failed
