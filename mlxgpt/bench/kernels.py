"""Times each kernel beside the same work in MLX's fused ops and in plain ops, all compiled."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlxgpt import machine
from mlxgpt.architecture import Rope
from mlxgpt.bench.harness import Measurement, alternate
from mlxgpt.metal import Rotation, forward_only
from mlxgpt.metal.cached import CachedAttention
from mlxgpt.metal.dispatch import Work
from mlxgpt.metal.drop import Dropout, threshold_of
from mlxgpt.metal.gating import SILU, Gate
from mlxgpt.metal.mask import Mask
from mlxgpt.metal.norm import RmsNorm
from mlxgpt.metal.operation import Arrays, Inputs, Operation
from mlxgpt.metal.qkv import SplitQkv
from mlxgpt.metal.rotate import Rotate
from mlxgpt.metal.selfcheck import check, noise_like, results_and_gradients
from mlxgpt.metal.softmax import MaskedSoftmax
from mlxgpt.metal.squares import GlobalNorm
from mlxgpt.metal.tiled import TiledAttention

# As in a model, many calls make a step and steps are queued, so that waiting is not what is timed.
_STEPS = 4
_CALLS: dict[Work, int] = {"large": 6, "small": 48}


@dataclass(frozen=True)
class Case:
    operation: Operation
    batch: int
    length: int
    work: Work = "large"  # Large work is timed with its backward pass, and small work without.
    stacked: bool = False  # As in a model's layers: each call takes the last one's result.

    @property
    def label(self) -> str:
        if self.work == "small":
            return "one token, forward"
        return f"{self.batch} x {self.length} tokens, forward and backward"


def cases(batch: int) -> list[Case]:
    """The shapes of the `small` preset, and for packed attention those of a 0.5B model."""
    dtype, width, head, length = mx.bfloat16, 384, 64, 256
    rotation = Rotation(Rope(dims=head).frequencies())
    threshold = threshold_of(0.2)
    per_token = [
        RmsNorm(dtype, width, 1e-6, dtype, adds=False),
        RmsNorm(dtype, width, 1e-6, dtype, adds=True),
        Rotate(dtype, head, rotation),
        SplitQkv(dtype, 6, 6, head, rotation, 1e-6, dtype),
        Gate(dtype, 1024, SILU),
    ]
    in_training = [
        Dropout(dtype, width, threshold),
        GlobalNorm(dtype, 8),
        MaskedSoftmax.for_rows(dtype, length, head**-0.5, Mask(), threshold),
    ]
    packed = TiledAttention(dtype, 14, 2, head, head**-0.5, Mask(packed=True))
    return [
        *(Case(operation, batch, length) for operation in (*per_token, *in_training)),
        Case(packed, 1, 1024),
        *(Case(operation, 1, 1, "small") for operation in per_token),
        Case(CachedAttention(dtype, 14, 2, head, head**-0.5, None), 1, 1023, "small", stacked=True),
    ]


def microseconds(case: Case, ways: Sequence[str], repeats: int) -> dict[str, list[float]]:
    """For a call of each of the operation's methods named: custom, builtin or reference."""
    calls = _CALLS[case.work]
    # Each call has arrays of its own, or the compiler would merge the calls.
    inputs = [case.operation.sample(case.batch, case.length) for _ in range(calls)]
    cotangents = noise_like(case.operation.builtin(*inputs[0]))
    mx.eval(inputs, cotangents)

    def contender(function: Callable[..., Arrays]) -> Callable[[], None]:
        def all_calls(inputs: list[Inputs], cotangents: Arrays) -> list[Sequence[mx.array]]:
            if case.work == "small":
                with forward_only():
                    if case.stacked:
                        return [_stacked(function, inputs)]
                    return [function(*arrays) for arrays in inputs]
            return [results_and_gradients(function, arrays, cotangents) for arrays in inputs]

        compiled = machine.compiled(all_calls)

        def steps() -> None:
            for _ in range(_STEPS - 1):
                mx.async_eval(compiled(inputs, cotangents))
            mx.eval(compiled(inputs, cotangents))

        return steps

    contenders = {way: contender(getattr(case.operation, way)) for way in ways}
    seconds = alternate(contenders, repeats)
    return {way: [1e6 * taken / calls / _STEPS for taken in seconds[way]] for way in ways}


def _stacked(function: Callable[..., Arrays], inputs: list[Inputs]) -> Arrays:
    """All calls share the last input, so what is derived from it is computed once."""
    first, *_, shared = inputs[0]
    results: Arrays = ()
    for _, *own, _ in inputs:
        results = function(results[0] if results else first, *own, shared)
    return results


def measure(quick: bool) -> Iterator[Measurement]:
    """Nothing on a CPU, where no kernel of ours runs."""
    if machine.backend() == "cpu":
        return
    for case in cases(batch=64 if machine.memory_limit() > 2**34 and not quick else 16):
        name = f"{case.operation.name}, {case.label}"
        if failure := check(case.operation).failure:
            raise RuntimeError(f"the {case.operation.name} kernel {failure}")
        times = microseconds(case, ("custom", "builtin", "reference"), 5 if quick else 20)
        yield Measurement(name, "µs", times["custom"], "MLX's fused ops", times["builtin"])
        yield Measurement(name, "µs", times["custom"], "composed ops", times["reference"])
