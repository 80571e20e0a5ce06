"""Events as the JSON objects of the event file."""

import json
import math
from dataclasses import fields
from types import UnionType
from typing import Any, get_args, get_origin

from mlxgpt.runs.events import Event


def _accepted(annotation: Any) -> tuple[type, ...]:
    options = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    kinds = [get_origin(option) or option for option in options]
    kinds = [kind if isinstance(kind, type) else str for kind in kinds]  # Literals are strings.
    return (*kinds, int, float) if int in kinds or float in kinds else tuple(kinds)


_TYPES = {kind.__name__.lower(): kind for kind in get_args(Event)}
_FIELDS = {kind: {f.name: _accepted(f.type) for f in fields(kind)} for kind in get_args(Event)}


def to_object(event: Event) -> dict[str, Any]:
    """JSON has no NaN or infinity, so those are stored as null."""
    stored: dict[str, Any] = {"type": type(event).__name__.lower()}
    for name in _FIELDS[type(event)]:
        value = getattr(event, name)
        stored[name] = None if isinstance(value, float) and not math.isfinite(value) else value
    return stored


def from_object(stored: dict[str, Any]) -> Event:
    """Raises KeyError or TypeError unless it is an event. Unknown fields are passed over."""
    kind = _TYPES[stored["type"]]
    values = {}
    for name, accepted in _FIELDS[kind].items():
        if name not in stored:
            continue
        values[name] = stored[name]
        if not isinstance(stored[name], accepted):
            if stored[name] is not None or float not in accepted or name == "step":
                raise TypeError(f"{name} has the wrong type")
            values[name] = math.nan
    event: Event = kind(**values)
    return event


def encode_line(event: Event) -> bytes:
    return json.dumps(to_object(event), separators=(",", ":")).encode() + b"\n"


def decode_line(line: bytes) -> Event | None:
    """None for a line that a crash tore, or a kind of event from a later version."""
    try:
        return from_object(json.loads(line.decode("utf-8-sig")))
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
