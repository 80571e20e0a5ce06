"""Kinds of flag that many commands declare."""

from typing import Annotated

from cyclopts import Parameter

Switch = Annotated[bool, Parameter(negative=())]  # Off unless given, so it has no `--no-` form.
