"""Moves a run's state to and from its checkpoints. Only the leader touches the disk."""

from pydantic import ValidationError

from mlxgpt.errors import InputError
from mlxgpt.model.trees import Tensors
from mlxgpt.notices import notice
from mlxgpt.runs.folder import Run
from mlxgpt.store.checkpoints import (
    choose_checkpoint,
    find_checkpoint,
    has_checkpoints,
    write_checkpoint,
)
from mlxgpt.training.meter import diverged
from mlxgpt.training.position import Position
from mlxgpt.training.step import Stepper
from mlxgpt.training.team import Team


class Keeper:
    def __init__(self, run: Run, stepper: Stepper, team: Team, keeps_best: bool) -> None:
        self._run, self._stepper, self._team, self._keeps_best = run, stepper, team, keeps_best
        self._saved_step = 0

    def restore(self) -> Position:
        """From the latest whole checkpoint, or from the start if there is none."""
        position = self._read() if self._team.leads and has_checkpoints(self._run) else Position()
        self._stepper.follow_leader()
        shared = self._team.bytes_from_leader(position.model_dump_json().encode())
        position = Position.model_validate_json(shared)
        self._saved_step = position.step
        return position

    def save(self, position: Position) -> bool:
        """False if this step is on disk already."""
        if position.step == self._saved_step:
            return False
        if not self._stepper.is_finite():
            raise diverged(position.step)
        if self._team.leads:
            tensors = self._stepper.model_weights(), self._stepper.resume_state()
            best = self.best_step(position)
            write_checkpoint(self._run, position.step, best, position.model_dump(), *tensors)
        self._saved_step = position.step
        return True

    def best_step(self, position: Position) -> int | None:
        """The step whose weights the run loads; None is the latest."""
        return position.best_step if self._keeps_best else None

    def loaded_weights(self, position: Position) -> Tensors | None:
        """The best weights, or None if those are the present ones."""
        if self.best_step(position) in (None, position.step):
            return None
        weights = self._stepper.model_weights()
        if self._team.leads:
            weights = choose_checkpoint(self._run, "best").tensors()
        names = sorted(weights)
        return dict(zip(names, self._team.from_leader([weights[n] for n in names]), strict=True))

    def _read(self) -> Position:
        checkpoint = find_checkpoint(self._run, "latest", ("model", "state"))
        if checkpoint is None:
            notice("Every checkpoint is damaged, so the run starts again from the beginning.")
            return Position()
        try:
            position = Position.model_validate(checkpoint.progress)
            self._stepper.restore(checkpoint.tensors("model"), checkpoint.tensors("state"))
        except (KeyError, ValueError, ValidationError):
            raise InputError(f"{checkpoint.path} does not fit the settings in run.json.") from None
        best = self.best_step(position)
        if best not in (None, position.step) and not find_checkpoint(self._run, best):
            notice(f"The best checkpoint, of step {best}, is damaged or gone.")
            position.best_step = position.best_score = None  # A score without weights can't stand.
        return position
