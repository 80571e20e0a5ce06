"""What a run's curves mean, in plain words."""

import math
from statistics import median

from mlxgpt.runs.history import History

_WINDOW = 5  # Losses are compared as medians of this many, so that one bad batch is no alarm.
_DIVERGED_RATIO, _DIVERGED_NATS = 1.3, 0.5
_OVERFIT_RATIO, _OVERFIT_EVALUATIONS = 1.02, 2


def warning(history: History, memorizes: bool = False) -> str:
    """A run that `memorizes` is meant to go past its best validation loss."""
    return _divergence(history) or ("" if memorizes else _overfitting(history))


def _divergence(history: History) -> str:
    advice = "Start again with a lower learning rate."
    if history.progress and not math.isfinite(history.progress.loss):
        return f"Diverged: the loss is no longer a number. {advice}"
    losses = [loss for _, loss in history.series["loss"]]
    if len(losses) < 2 * _WINDOW:
        return ""
    now = median(losses[-_WINDOW:])
    starts = range(0, len(losses) - _WINDOW, _WINDOW)
    lowest = min(median(losses[start : start + _WINDOW]) for start in starts)
    if now > max(lowest * _DIVERGED_RATIO, lowest + _DIVERGED_NATS):
        return f"Diverging: the loss has climbed from {lowest:.3g} to {now:.3g}. {advice}"
    return ""


def _overfitting(history: History) -> str:
    best = history.best
    recent = history.validations[-_OVERFIT_EVALUATIONS:]
    if best and all(v.step > best.step and v.loss > best.loss * _OVERFIT_RATIO for v in recent):
        return (
            f"Overfitting: since step {best.step:,} the model has got worse on text that it has "
            "not seen. That step's weights are kept; more data would help."
        )
    return ""
