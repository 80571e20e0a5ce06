"""Continuing a run of either kind."""

from pathlib import Path

from mlxgpt.data.discovery import Paths, as_paths
from mlxgpt.errors import InputError
from mlxgpt.runs.folder import Run
from mlxgpt.settings import RunSettings
from mlxgpt.store.checkpoints import list_checkpoints
from mlxgpt.training.conduct import conduct
from mlxgpt.training.job import Callback, Job, Result
from mlxgpt.training.recorded import move_data, recorded_data


def resume(
    run: str | Path,
    *,
    steps: int | None = None,
    minutes: float | None = None,
    data: Paths = (),
    on_event: Callback | None = None,
) -> Result:
    """Continue from the latest checkpoint, to the weights that an unbroken run would reach.

    `steps` and `minutes` are new totals for the whole run. `data` is where its data now lies.
    """
    RunSettings.gather({"steps": steps, "minutes": minutes})

    def begin() -> tuple[Run, Job]:
        opened = Run.open(run)
        with opened.lock():
            if paths := as_paths(data):
                move_data(opened, paths)
            if steps or minutes:
                recorded_data(opened)  # The budget stays as it is unless the run can go on.
                _extend(opened, steps, minutes)
            return opened, _reopen(opened)

    return conduct(begin, _reopen, on_event)


def _extend(run: Run, steps: int | None, minutes: float | None) -> None:
    settings = run.record.settings
    if (steps, minutes) == (settings.get("steps"), settings.get("minutes")):
        return
    reached = max((checkpoint.step for checkpoint in list_checkpoints(run)), default=0)
    if steps and steps <= reached:
        raise InputError(
            f"{run.path} is at step {reached} already. --steps is the total, so give a larger one."
        )
    # Asking for more overrides whatever stopped the run early.
    budget = {"steps": steps, "minutes": minutes, "patience": 0, "target_loss": None}
    run.update_record(settings=settings | budget)


def _reopen(run: Run) -> Job:
    if run.record.kind == "finetune":
        from mlxgpt.training.finetune import reopen
    else:
        from mlxgpt.training.scratch import reopen
    return reopen(run)
