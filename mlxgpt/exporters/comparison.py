"""Checks that an export, opened again, answers as its source did."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from mlxgpt.errors import MlxgptError
from mlxgpt.notices import logger, notice
from mlxgpt.store.bundle import Bundle

_TEXT = "The ferry left at 7:45, and we watched the lights of the town go by.\nWhat came next? Café"
_QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
_MOST_TOKENS = 48
# Mean divergences, in nats per token. Half precision gives about a hundredth of the first.
_WRONG = 0.05
_NOTICEABLE = 0.25


@dataclass(frozen=True)
class Reading:
    """What a model makes of a fixed text."""

    text_ids: list[int]
    chat_ids: list[int]
    log_probabilities: mx.array


@dataclass(frozen=True)
class Comparison:
    tokens: int
    same_top_tokens: int
    divergence: float  # Kullback-Leibler, from the source, in nats per token.


def take_reading(bundle: Bundle) -> Reading:
    network, tokenizer = bundle.network, bundle.tokenizer
    with _without_notices():
        text_ids = tokenizer.start_ids + tokenizer.encode(_TEXT)
        chat_ids = tokenizer.encode_chat(_QUESTION) if bundle.is_chat else []
    ids = (chat_ids + text_ids)[-_MOST_TOKENS:][: network.architecture.context]
    logits = network.head(network(mx.array([ids])))[0].astype(mx.float32)
    if not mx.isfinite(logits).all():
        raise MlxgptError(
            f"{bundle.name} gives scores that are not finite, so nothing was exported."
        )
    log_probabilities = nn.log_softmax(logits)
    mx.eval(log_probabilities)
    return Reading(text_ids, chat_ids, log_probabilities)


@contextmanager
def _without_notices() -> Iterator[None]:
    """A small vocabulary would complain of characters in a text that the user never wrote."""
    thread = threading.get_ident()

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(from_elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(from_elsewhere)


def compare(source: Reading, reopened: Bundle, *, quantized: bool) -> Comparison:
    export = take_reading(reopened)
    if (export.text_ids, export.chat_ids) != (source.text_ids, source.chat_ids):
        raise MlxgptError(
            "The export was discarded: its tokenizer gave other ids than the source's."
        )
    before, after = source.log_probabilities, export.log_probabilities
    divergence = max(float((mx.exp(before) * (before - after)).sum(-1).mean()), 0.0)
    same = int((before.argmax(-1) == after.argmax(-1)).sum())
    if not quantized and divergence > _WRONG:
        raise MlxgptError(
            f"The export was discarded: reopened, it differs from its source by {divergence:.2f} "
            "nats per token."
        )
    if divergence > _NOTICEABLE:
        notice(
            "Quantizing changes this model's answers noticeably. More bits would keep it closer."
        )
    return Comparison(len(before), same, divergence)
