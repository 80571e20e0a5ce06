"""The loss and accuracy of a run's weights on some batches, added up over all machines."""

from collections.abc import Iterable
from typing import NamedTuple

import mlx.core as mx

from mlxgpt import machine
from mlxgpt.data.batch import Batch
from mlxgpt.model.loss import score
from mlxgpt.model.trees import Tensors
from mlxgpt.training.cluster import Cluster
from mlxgpt.training.feed import Feed, feed_of, scored_states
from mlxgpt.training.lanes import LANES, in_lanes
from mlxgpt.training.passes import Passes
from mlxgpt.training.state import TrainingState


class Score(NamedTuple):
    loss: float = 0.0  # Summed.
    correct: float = 0.0
    targets: float = 0.0


class Scorer:
    def __init__(self, state: TrainingState, passes: Passes, cluster: Cluster) -> None:
        self._state, self._passes, self._cluster = state, passes, cluster
        self._compiled_pass = machine.compiled(self._score_pass)

    def evaluate(self, batches: Iterable[Batch], weights: Tensors | None = None) -> Score:
        """Scores `weights`, by default the model's present ones."""
        weights = self._state.for_inference(weights)
        loss = correct = count = 0.0
        waiting: list[tuple[mx.array, mx.array]] = []
        for batch in batches:
            count += batch.scored
            for part in self._passes.of(batch):
                waiting += self._start(weights, part)
                while len(waiting) > 1:
                    more, hits = waiting.pop(0)
                    loss, correct = loss + float(more), correct + float(hits)
        for more, hits in waiting:
            loss, correct = loss + float(more), correct + float(hits)
        self._state.take_back()
        loss, correct = self._cluster.add_up(loss, correct)
        return Score(loss, correct, count)

    def _start(self, weights: Tensors, batch: Batch) -> list[tuple[mx.array, mx.array]]:
        if self._passes.has_lanes:
            calls = [(weights, feed_of(part)) for part in batch.divide(LANES)]
            return in_lanes(self._score_pass, calls)
        with self._passes.queueing():
            scores = self._compiled_pass(weights, feed_of(batch))
            mx.async_eval(scores)
        return [scores]

    def _score_pass(self, weights: Tensors, feed: Feed) -> tuple[mx.array, mx.array]:
        self._state.lend(weights)
        network = self._state.network
        return score(network, scored_states(network, feed), feed.targets)
