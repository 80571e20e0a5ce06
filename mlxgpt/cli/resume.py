"""`mlxgpt resume`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter


def resume(
    run: Path,
    /,
    *,
    steps: int | None = None,
    minutes: float | None = None,
    data: Annotated[list[Path] | None, Parameter(consume_multiple=True)] = None,
    json: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Continue a run from its last checkpoint.

    Parameters
    ----------
    run
        The run's folder.
    steps
        A new total of steps, to go further than planned.
    minutes
        A new total of training time.
    data
        Where the run's data now lies, if it has moved.
    json
        Print the result as JSON.
    """
    from mlxgpt.cli.finetune import show_change
    from mlxgpt.cli.progress import ProgressDisplay
    from mlxgpt.cli.training_report import report
    from mlxgpt.runs.folder import Run
    from mlxgpt.training import resuming

    with ProgressDisplay() as on_event:
        result = resuming.resume(
            run, steps=steps, minutes=minutes, data=data or (), on_event=on_event
        )
    if result.leads and not json and Run.open(run).record.kind == "finetune":
        show_change(result)
    report(result, json)
