"""What has been learned about the kernels on this chip, kept between starts."""

import hashlib
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import mlx.core as mx

from mlxgpt import __version__
from mlxgpt.errors import InputError
from mlxgpt.files import cache_dir, read_json, write_json
from mlxgpt.machine import device_name
from mlxgpt.metal.launch import sources
from mlxgpt.metal.operation import Operation
from mlxgpt.metal.selfcheck import Verdict, check

FORMAT = 1  # Part of the file's name, so that each version reads only its own.


@dataclass
class Verdicts:
    checks: dict[str, Verdict] = field(default_factory=dict)  # By variant.
    wins: dict[str, bool] = field(default_factory=dict)  # By operation and size of work.

    @classmethod
    def load(cls) -> "Verdicts":
        """A missing or damaged file only means checking again."""
        try:
            stored = read_json(_path())
            checks = {key: Verdict(**verdict) for key, verdict in stored["checks"].items()}
            return cls(checks, dict(stored["wins"]))
        except (InputError, OSError, KeyError, TypeError, ValueError, AttributeError):
            return cls()

    def save(self) -> None:
        with suppress(OSError):  # With a read-only cache, each start checks again.
            write_json(_path(), asdict(self))


def verdict_on(operation: Operation) -> Verdict:
    key = f"{operation.name} {_digest(repr(operation))}"
    if verdict := Verdicts.load().checks.get(key):
        return verdict
    verdict = check(operation)
    known = Verdicts.load()  # Another process may have added to it meanwhile.
    known.checks[key] = verdict
    known.save()
    return verdict


def _path() -> Path:
    """Named for all that could change a verdict. Metal's compiler comes with the system."""
    versions = (FORMAT, __version__, mx.__version__, platform.version())  # type: ignore[attr-defined]
    return cache_dir("kernels") / f"{_digest(repr((device_name(), versions, sources())))}.json"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
