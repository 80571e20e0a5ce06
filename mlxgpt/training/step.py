"""One training step: forward, backward and update, compiled, and never waiting on the host."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxgpt.data.tokens.batch import Batch
from mlxgpt.device import machine
from mlxgpt.infer.scoring import Feed, feed_of
from mlxgpt.model.network import Network, Tensors, TrainingMode, compiled_for, drawing_from
from mlxgpt.settings.run import RunSettings
from mlxgpt.training.cluster import Cluster
from mlxgpt.training.lanes import LANES, in_lanes
from mlxgpt.training.likelihoods import Likelihoods
from mlxgpt.training.memory import MemoryPlan
from mlxgpt.training.micro_batches import MicroBatcher
from mlxgpt.training.objective import Objective
from mlxgpt.training.optimizer import Rates, State
from mlxgpt.training.state import TrainingState


class StepResults(NamedTuple):
    loss: mx.array
    grad_norm: mx.array
    metrics: Tensors  # The objective's `reports`.


class StepAbandoned(Exception):
    """The step was given up before it changed any weight."""


class Stepper:
    def __init__(
        self,
        network: Network,
        objective: Objective,
        settings: RunSettings,
        plan: MemoryPlan,
        cluster: Cluster,
        rate_scales: Mapping[str, float] | None = None,
        gives_up: Callable[[], bool] = lambda: False,
    ) -> None:
        """`gives_up` is asked between the micro-batches of a step."""
        self._network, self._settings, self._cluster = network, settings, cluster
        self._objective = objective
        self._network.training_mode = TrainingMode(
            settings.dropout or 0.0,
            settings.attention_dropout,
            settings.layer_drop,
            plan.recomputed_blocks,
        )
        self.state = TrainingState(network, settings, rate_scales or {})
        self.micro_batcher = MicroBatcher(network.architecture, plan, cluster)
        objective.begin(Likelihoods(self.state, self.micro_batcher, cluster), gives_up)
        self._optimizer = self.state.optimizer
        self._gives_up = gives_up if cluster.size == 1 else lambda: False  # Ranks keep in step.
        self._whole_step = compiled_for(network, self._step)
        self._add_micro_batch = compiled_for(network, self._accumulate)
        self._apply = machine.compiled(self._optimizer.update)

    def advance(self, batch: Batch, step: int, learning_rate: float) -> StepResults:
        """Starts an update, and returns its results without waiting for them."""
        with self.micro_batcher.queueing():
            results = self.build(batch, step, learning_rate)
            mx.async_eval(self.state.arrays, results)
        return results

    def build(self, batch: Batch, step: int, learning_rate: float) -> StepResults:
        """As `advance`, but leaves the graph for the caller to evaluate."""
        if not len(batch.inputs):
            zero = mx.array(0.0)
            return StepResults(zero, zero, dict.fromkeys(self._objective.reports, zero))
        scale = mx.array(1 / max(self._objective.count(batch), 1))  # The whole batch's mean.
        rates = self._optimizer.rates(step, learning_rate)
        parts = self.micro_batcher.of(batch)
        if not self._network.training:
            self._network.train()
        if len(parts) == 1 and self.micro_batcher.has_lanes:
            figures, norm = self._step_in_lanes(parts[0], step, scale, rates)
        elif len(parts) == 1 and self._cluster.size == 1:
            feed, key = feed_of(parts[0]), self._key(step, 0)
            self.state.arrays, figures, norm = self._whole_step(
                self.state.arrays, feed, scale, key, rates
            )
        else:
            figures, *gradients = self._cluster.sum(self._total_of(parts, step, scale))
            self.state.arrays, norm = self._apply(self.state.arrays, gradients, rates)
        self.state.take_back()
        loss, *others = figures if figures.ndim else [figures]
        return StepResults(loss, norm, dict(zip(self._objective.reports, others, strict=True)))

    def _step(
        self, state: State, feed: Feed, scale: mx.array, key: mx.array, rates: Rates
    ) -> tuple[State, mx.array, mx.array]:
        figures, gradients = self._gradients(self.state.for_training(state), feed, scale, key)
        state, norm = self._optimizer.update(state, gradients, rates)
        return state, figures, norm

    def _step_in_lanes(
        self, batch: Batch, step: int, scale: mx.array, rates: Rates
    ) -> tuple[mx.array, mx.array]:
        weights = self.state.for_training(self.state.arrays)
        calls = [
            (weights, feed_of(part), scale, self._key(step, index))
            for index, part in enumerate(batch.divide(LANES))
        ]
        figures, gradients = zip(*in_lanes(self._gradients, calls), strict=True)
        totals = [reduce(mx.add, parts) for parts in zip(*gradients, strict=True)]
        self.state.arrays, norm = self._optimizer.update(self.state.arrays, totals, rates, in_lanes)
        return reduce(mx.add, figures), norm

    def _total_of(self, parts: Sequence[Batch], step: int, scale: mx.array) -> list[mx.array]:
        """The figures, then each stack's gradient, summed over the micro-batches."""
        weights = self.state.for_training(self.state.arrays)
        count = len(self._objective.reports)
        totals = [mx.zeros(1 + count if count else ()), *(mx.zeros(w.shape) for w in weights)]
        for index, part in enumerate(parts):
            if index and self._gives_up():
                self.state.take_back()
                raise StepAbandoned
            earlier = totals[0]
            totals = self._add_micro_batch(
                totals, weights, feed_of(part), scale, self._key(step, index)
            )
            mx.eval(earlier)  # So that only one micro-batch's activations exist at a time.
            mx.async_eval(totals)
        return totals

    def _accumulate(
        self,
        totals: list[mx.array],
        weights: list[mx.array],
        feed: Feed,
        scale: mx.array,
        key: mx.array,
    ) -> list[mx.array]:
        figures, gradients = self._gradients(weights, feed, scale, key)
        return [total + more for total, more in zip(totals, (figures, *gradients), strict=True)]

    def _gradients(
        self, weights: list[mx.array], feed: Feed, scale: mx.array, key: mx.array
    ) -> tuple[mx.array, list[mx.array]]:
        """The figures are the loss alone, or a vector of it and the objective's `reports`."""

        def loss_of(weights: list[mx.array]) -> tuple[mx.array, Tensors]:
            self.state.lend_stacks(weights)
            return self._objective.loss(self._network, feed, scale)

        with drawing_from(key):
            (loss, metrics), gradients = mx.value_and_grad(loss_of)(weights)
        others = [metrics[name] for name in self._objective.reports]
        return mx.stack([loss, *others]) if others else loss, gradients

    def _key(self, step: int, index: int) -> mx.array:
        entropy = (self._settings.seed, step, index * self._cluster.size + self._cluster.rank)
        return mx.array(np.random.SeedSequence(entropy).generate_state(2))
