"""Moves a run's state to and from its checkpoints. Only the leader touches the disk."""

from typing import Self

from pydantic import BaseModel, field_validator, model_validator

from mlxgpt.errors import InputError
from mlxgpt.model.network import Tensors
from mlxgpt.notices import notice
from mlxgpt.runs.folder import Run
from mlxgpt.store.checkpoints import (
    choose_checkpoint,
    find_checkpoint,
    has_checkpoints,
    write_checkpoint,
)
from mlxgpt.training.cluster import Cluster
from mlxgpt.training.meter import diverged
from mlxgpt.training.state import TrainingState


class Position(BaseModel):
    """Data order, dropout and the schedule are functions of `step`, so they need no state."""

    step: int = 0
    tokens: int = 0
    computed_tokens: int = 0
    seconds: float = 0.0
    validation_stride: int = 0
    samples_rows: bool = False  # The first runs sampled whole batches.
    loss_before: float | None = None
    best_step: int | None = None
    best_score: dict[str, float] | None = None  # On the held-out sample.
    highest_answers: list[float] = []  # Each one's score, where answers choose the best.
    evaluations_since_best: int = 0
    evaluated_step: int = 0
    evaluated_seconds: float = 0.0

    @model_validator(mode="after")
    def _before_prefixes_were_shared(self) -> Self:
        """Such a run computed every token, and kept no separate count."""
        if "computed_tokens" not in self.model_fields_set:
            self.computed_tokens = self.tokens
        return self

    @field_validator("best_score", mode="before")
    @classmethod
    def _from_format_1(cls, score: object) -> object:
        """It kept the summed loss, the right predictions and the number of targets."""
        if isinstance(score, list) and len(score) == 3 and score[2]:
            return {"loss": score[0] / score[2], "accuracy": score[1] / score[2]}
        return score


class Checkpointer:
    def __init__(self, run: Run, state: TrainingState, cluster: Cluster, keeps_best: bool) -> None:
        self._run, self._state, self._cluster, self._keeps_best = run, state, cluster, keeps_best
        self._saved = 0, 0

    def restore(self) -> Position:
        """From the latest whole checkpoint, or from the start if there is none."""
        position = (
            self._read() if self._cluster.leads and has_checkpoints(self._run) else Position()
        )
        self._state.follow_leader(self._cluster)
        shared = self._cluster.bytes_from_leader(position.model_dump_json().encode())
        position = Position.model_validate_json(shared)
        self._saved = position.step, position.evaluated_step
        return position

    def save(self, position: Position) -> bool:
        """False if this step, with its evaluation, is on disk already."""
        if (position.step, position.evaluated_step) == self._saved:
            return False
        if not self._state.is_finite():
            raise diverged(position.step)
        if self._cluster.leads:
            tensors = self._state.model_weights(), self._state.resume_state()
            best = position.best_step  # Kept even if the run loads its latest.
            write_checkpoint(self._run, position.step, best, position.model_dump(), *tensors)
        self._saved = position.step, position.evaluated_step
        return True

    def best_step(self, position: Position) -> int | None:
        """The step whose weights the run loads; None is the latest."""
        return position.best_step if self._keeps_best else None

    def loaded_weights(self, position: Position) -> Tensors | None:
        """The best weights, or None if those are the present ones."""
        if self.best_step(position) in (None, position.step):
            return None
        weights = self._state.model_weights()
        if self._cluster.leads:
            weights = choose_checkpoint(self._run, "best").tensors()
        names = sorted(weights)
        return dict(zip(names, self._cluster.from_leader([weights[n] for n in names]), strict=True))

    def _read(self) -> Position:
        checkpoint = find_checkpoint(self._run, "latest", ("model", "state"))
        if checkpoint is None:
            notice("Every checkpoint is damaged, so the run starts again from the beginning.")
            return Position()
        try:
            position = Position.model_validate(checkpoint.progress)
            self._state.restore(checkpoint.tensors("model"), checkpoint.tensors("state"))
        except (KeyError, ValueError):
            raise InputError(f"{checkpoint.path} does not fit the settings in run.json.") from None
        best = position.best_step
        if best not in (None, position.step) and not find_checkpoint(self._run, best):
            notice(f"The best checkpoint, of step {best}, is damaged or gone.")
            position.best_step = position.best_score = None  # A score without weights can't stand.
            position.highest_answers = []
        return position
