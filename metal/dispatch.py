"""Chooses between our kernel and MLX's own ops for each call, and records what ran."""

from functools import cache
from typing import Literal, get_args

import mlx.core as mx

from mlxgpt.errors import InputError
from mlxgpt.machine import Backend, backend
from mlxgpt.metal.operation import KERNEL_DTYPES, Arrays, Operation
from mlxgpt.metal.verdicts import Verdicts, verdict_on
from mlxgpt.notices import notice

KernelChoice = Literal["auto", "custom", "builtin"]
Work = Literal["small", "large"]

_SMALL_ENTRIES = 2**15  # Up to here, as in decoding, a call costs its dispatch and not its bytes.

_choice: KernelChoice = "auto"
_ran: dict[str, set[str]] = {}


def use_kernels(choice: KernelChoice) -> None:
    """Holds for functions traced from now on, and starts a new record.

    `custom` takes every kernel that passes its check, `auto` leaves out those that are slower on
    this chip, and `builtin` takes none.
    """
    global _choice
    if choice not in get_args(KernelChoice):
        raise InputError(f"kernels must be auto, custom or builtin, not {choice!r}")
    if choice == "custom" and backend() == "cpu":
        notice("Custom kernels need a GPU, so MLX's own ops run in their place.")
    _choice = choice
    _ran.clear()
    _takes_custom.cache_clear()


def kernels_used() -> dict[str, str]:
    """For each operation that was called: `metal`, `cuda`, `builtin`, or two joined by `+`."""
    return {name: "+".join(sorted(ways, reverse=True)) for name, ways in sorted(_ran.items())}


def run(operation: Operation, x: mx.array, *others: mx.array | int | None) -> Arrays:
    platform = backend()
    # Nothing in MLX guards an empty grid or a null buffer.
    if platform != "cpu" and x.size and _takes_custom(operation, work_of(x), platform):
        record(operation.name, platform)
        return operation.custom(x, *others)
    record(operation.name, "builtin")
    return operation.builtin(x, *others)


def record(name: str, way: str) -> None:
    _ran.setdefault(name, set()).add(way)


def work_of(x: mx.array) -> Work:
    return "small" if x.size <= _SMALL_ENTRIES else "large"


def timing_key(operation: Operation, work: Work) -> str:
    return f"{operation.name} {work}"


@cache
def _takes_custom(operation: Operation, work: Work, platform: Backend) -> bool:
    if _choice == "builtin" or operation.dtype not in KERNEL_DTYPES:
        return False
    if _choice == "auto":
        wins = Verdicts.load().wins.get(timing_key(operation, work), operation.expected_to_win())
        if not wins:
            return False
    if failure := verdict_on(operation).failure:
        _announce(f"The {operation.name} kernel {failure}; MLX's own ops run in its place.")
    return not failure


@cache
def _announce(text: str) -> None:
    notice(f"{text} `mlxgpt doctor` checks it again.")
