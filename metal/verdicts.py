"""Checks each kernel against its reference on this chip, and keeps the verdicts between starts."""

import hashlib
import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import mlx.core as mx

from mlxgpt import __version__
from mlxgpt.device.faults import explain_device_error
from mlxgpt.device.machine import device_name
from mlxgpt.errors import InputError
from mlxgpt.files import cache_dir, read_json, write_json
from mlxgpt.metal.launch import sources
from mlxgpt.metal.operation import (
    Arrays,
    Case,
    Inputs,
    Operation,
    Work,
    float_vjp,
    is_float,
    noise,
    taking_gradients,
)

# Relative to an array's largest entry. Float32 leaves room for a reference in TF32.
TOLERANCES = {mx.float32: 4e-3, mx.float16: 8e-3, mx.bfloat16: 3e-2}


@dataclass(frozen=True)
class Verdict:
    error: float | None  # None if the kernel gave no finite answer.
    failure: str | None = None


def check(operation: Operation) -> Verdict:
    """Safe while `mx.compile` or `mx.grad` is tracing: it evaluates only arrays of its own."""
    try:
        with taking_gradients(operation.has_gradient):
            error = largest_error(operation, operation.sample(2, operation.check_length))
    except (RuntimeError, ValueError) as cause:
        if explain_device_error(cause):
            raise  # Lack of memory or another app's fault says nothing about the kernel.
        lines = str(cause).splitlines() or [type(cause).__name__]
        reason = next((line for line in lines if "error" in line), lines[0])
        return Verdict(None, f"does not run ({reason.strip()[:200]})")
    if error <= TOLERANCES[operation.dtype]:
        return Verdict(error)
    return Verdict(error if error < mx.inf else None, f"disagrees with MLX (by {error:.1e})")


def largest_error(operation: Operation, inputs: Inputs) -> float:
    """The worst over all results and gradients, each relative to its array's largest entry."""
    widened = [x.astype(mx.float32) if is_float(x) and x is not None else x for x in inputs]
    ours: Sequence[mx.array]
    exact: Sequence[mx.array]
    if operation.has_gradient:
        ours = results_and_gradients(operation.custom, inputs)
        exact = results_and_gradients(operation.reference, widened)
    else:
        ours = operation.decoded(operation.custom(*inputs))
        exact = operation.decoded(operation.reference(*widened))
    return float(mx.stack([_error(*pair) for pair in zip(ours, exact, strict=True)]).max())


def _error(found: mx.array, wanted: mx.array) -> mx.array:
    gaps = mx.abs(found - wanted) / mx.maximum(mx.abs(wanted).max(), 1e-2)
    return mx.where(mx.isnan(gaps), mx.inf, gaps).max()


def results_and_gradients(
    function: Callable[..., Arrays], inputs: Inputs, cotangents: Arrays | None = None
) -> list[mx.array]:
    """With gradients of the floating-point inputs. The cotangents are random by default."""
    results, gradients = float_vjp(function, inputs, cotangents or noise_like(function(*inputs)))
    return [*results, *gradients]


def noise_like(results: Arrays) -> Arrays:
    return tuple(noise(100 + index, x.shape, x.dtype) for index, x in enumerate(results))


FORMAT = 1  # Part of the file's name, so that each version reads only its own.


@dataclass
class Verdicts:
    checks: dict[str, Verdict] = field(default_factory=dict)  # By variant.
    wins: dict[str, bool] = field(default_factory=dict)  # By `timing_key` or `trial_key`.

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


def timing_key(operation: Operation, work: Work) -> str:
    return f"{operation.name} {work}"


def trial_key(case: Case) -> str:
    return f"{_variant_key(case.operation)} {case.batch} x {case.length}"


def _variant_key(operation: Operation) -> str:
    return f"{operation.name} {_digest(repr(operation))}"


def verdict_on(operation: Operation) -> Verdict:
    key = _variant_key(operation)
    if verdict := Verdicts.load().checks.get(key):
        return verdict
    verdict = check(operation)
    known = Verdicts.load()  # Another process may have added to it meanwhile.
    known.checks[key] = verdict
    known.save()
    return verdict


def _path() -> Path:
    """Named by a hash of all that could change a verdict; macOS supplies the Metal compiler."""
    versions = (FORMAT, __version__, mx.__version__, platform.version())  # type: ignore[attr-defined]
    return cache_dir("kernels") / f"{_digest(repr((device_name(), versions, sources())))}.json"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
