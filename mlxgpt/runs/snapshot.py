"""A stored History, so that opening a long run replays only the end of its event file.

It is a cache: one that is missing, damaged or made from other events is ignored.
"""

import json
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

from mlxgpt.files import atomic_path, read_json
from mlxgpt.runs.encoding import from_object, to_object
from mlxgpt.runs.folder import Run
from mlxgpt.runs.history import SERIES, History

_FORMAT = 1
_NAME = "events.cache.json"
_CHECKED_BYTES = 1024


@dataclass
class Snapshot:
    history: History = field(default_factory=History)
    offset: int = 0  # Bytes of the event file that `history` covers.
    marks: list[tuple[int, int]] = field(default_factory=list)  # Steps, and where to find them.


def load_snapshot(run: Run) -> Snapshot:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        stored = read_json(run.path / _NAME)
        if (stored["format"], stored["checksum"]) == (_FORMAT, _checksum(run, stored["offset"])):
            series = {name: [(int(s), float(v)) for s, v in stored[name]] for name in SERIES}
            state = {name: _restore(value) for name, value in stored["state"].items()}
            marks = [(int(step), int(offset)) for step, offset in stored["marks"]]
            return Snapshot(History(series, **state), stored["offset"], marks)
    return Snapshot()


def save_snapshot(run: Run, snapshot: Snapshot) -> None:
    history = snapshot.history
    state = {f.name: getattr(history, f.name) for f in fields(history) if f.name != "series"}
    stored = {"format": _FORMAT, "offset": snapshot.offset, "marks": snapshot.marks, "state": state}
    with suppress(OSError):  # A read-only run still opens, only more slowly.
        stored |= {"checksum": _checksum(run, snapshot.offset), **history.series}
        with atomic_path(run.path / _NAME) as partial:
            partial.write_text(json.dumps(stored, default=to_object), encoding="utf-8")


def _restore(value: Any) -> Any:
    if isinstance(value, list):
        return [from_object(event) for event in value]
    return from_object(value) if isinstance(value, dict) else value


def _checksum(run: Run, offset: int) -> int:
    with run.events_path.open("rb") as file:
        start = file.seek(max(0, offset - _CHECKED_BYTES))
        return zlib.crc32(file.read(offset - start))
