"""A batch as the compiled step takes it."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxgpt.data.batch import UNSCORED, Batch
from mlxgpt.integers import ceil_div, round_up
from mlxgpt.model.network import Network

_SCORED_SIZES = 4  # Shapes to compile for, per batch shape, when few positions are scored.


class Feed(NamedTuple):
    """One pass's arrays."""

    inputs: mx.array
    documents: mx.array | None
    scored: mx.array | None  # Flat positions that reach the head; None is all.
    targets: mx.array


def feed_of(batch: Batch) -> Feed:
    """Sends only scored positions to the head, padded to one of a few sizes."""
    targets, scored = batch.targets.reshape(-1), None
    unit = ceil_div(len(targets), _SCORED_SIZES)
    size = round_up(max(batch.scored, 1), unit)
    if size < len(targets):
        # Unscored positions are the padding, so that no position appears twice.
        scored = np.argsort(targets == UNSCORED, kind="stable")[:size].astype(np.int32)
        targets = targets[scored]
    documents, places = (None if x is None else mx.array(x) for x in (batch.documents, scored))
    return Feed(mx.array(batch.inputs), documents, places, mx.array(targets))


def scored_states(network: Network, feed: Feed) -> mx.array:
    """The hidden states that reach the head: a row for each of the feed's targets."""
    hidden = network(feed.inputs, documents=feed.documents).flatten(0, 1)
    return hidden if feed.scored is None else hidden[feed.scored]
