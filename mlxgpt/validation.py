"""Pydantic's errors as one line that names the option."""

import reprlib
from collections.abc import Callable, Sequence

from pydantic import ValidationError

Location = Sequence[int | str]


def as_flag(location: Location) -> str:
    names = [part for part in location if isinstance(part, str) and part.isidentifier()]
    return f"--{names[-1].replace('_', '-')}" if names else ""


def as_key(location: Location) -> str:
    return ".".join(map(str, location))


def explain_invalid(error: ValidationError, name: Callable[[Location], str] = as_flag) -> str:
    """The first fault, as in `--steps 0: input should be greater than 0`."""
    fault = error.errors()[0]
    option = name(fault["loc"])
    if fault["type"] == "extra_forbidden":
        return f"{option} is not a known setting"
    if fault["type"] == "missing":
        return f"{option} is missing"
    reason = fault["msg"].removeprefix("Value error, ")
    if reason == fault["msg"]:
        reason = reason[:1].lower() + reason[1:]
    return f"{option} {reprlib.repr(fault['input'])}: {reason}" if option else reason
