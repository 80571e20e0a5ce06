"""Requests to a run from other processes. Each is an empty file, so none is ever half-written."""

import time
from typing import Literal, get_args

from mlxgpt.runs.folder import Run

Request = Literal["pause", "continue", "save", "stop"]


def request(run: Run, action: Request) -> None:
    run.requests_dir.mkdir(exist_ok=True)
    (run.requests_dir / f"{time.time_ns()}.{action}").touch()


def take_requests(run: Run) -> list[str]:
    """The requests made since the last call, oldest first."""
    try:
        paths = sorted(run.requests_dir.iterdir())
    except FileNotFoundError:
        return []
    for path in paths:
        path.unlink(missing_ok=True)
    return [path.suffix[1:] for path in paths if path.suffix[1:] in get_args(Request)]
