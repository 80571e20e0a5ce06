"""Kinds of flag that many commands declare."""

from typing import Annotated

from cyclopts import Parameter

# Off unless given, so it has no `--no-` form.
Switch = Annotated[bool, Parameter(negative=(), show_default=False)]
