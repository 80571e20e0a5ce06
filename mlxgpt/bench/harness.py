"""What every benchmark shares: fair timing, and the rows of the report."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlxgpt.bench.roofline import Cost

# The note for a row that runs the peer's own command, on a CPU.
UNLIKE_PRECISION = "mlxgpt computes in float32 on a CPU, mlx-lm in bfloat16"


@dataclass(frozen=True)
class Measurement:
    """One figure of ours, beside a peer's if there is one. Each is the list of its repeats."""

    name: str
    unit: str  # Such as "s", "ms", "tokens/s" or "bytes". For a rate, more is better.
    ours: Sequence[float]
    peer: str | None = None
    theirs: Sequence[float] = ()
    note: str = ""
    cost: "Cost | None" = None  # Of each of our tokens, if the unit is tokens/s.

    @property
    def ratio(self) -> float | None:
        """How many times better our median is than the peer's."""
        if not (self.ours and self.theirs):
            return None
        ours, theirs = statistics.median(self.ours), statistics.median(self.theirs)
        better, worse = (ours, theirs) if self.unit.endswith("/s") else (theirs, ours)
        return float(better / worse) if worse else None

    def report(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "unit": self.unit,
            "ours": _spread(self.ours),
            "peer": self.peer,
            "theirs": _spread(self.theirs),
            "ratio": self.ratio,
            "note": self.note,
            "flop_per_token": self.cost and self.cost.flop,
            "bytes_per_token": self.cost and self.cost.bytes,
            "share_of_peak": self.cost and self.cost.share_of_peak(self.ours),
        }


def _spread(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    values = [float(value) for value in values]  # NumPy's numbers are not JSON.
    middle = statistics.median(values)
    return {"median": middle, "min": min(values), "max": max(values), "repeats": len(values)}


def rates(count: float, seconds: Sequence[float]) -> list[float]:
    """Items per second, for each repeat."""
    return [count / taken for taken in seconds]
