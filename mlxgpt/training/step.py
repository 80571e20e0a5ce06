"""One training step: forward, backward and update, compiled, and never waiting on the host."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_unflatten

from mlxgpt import machine
from mlxgpt.data.batch import Batch
from mlxgpt.model.loss import score, training_loss
from mlxgpt.model.network import Network, TrainingMode
from mlxgpt.model.randomness import drawing_from
from mlxgpt.model.trees import Tensors, flattened
from mlxgpt.settings import RunSettings
from mlxgpt.training.feed import Feed, feed_of
from mlxgpt.training.lanes import LANES, in_lanes, suits_lanes
from mlxgpt.training.memory import MemoryPlan, compute_dtype
from mlxgpt.training.optimizer import Optimizer, Rates, State
from mlxgpt.training.team import Team
from mlxgpt.training.weights import plan_stacks, stacked, trained_weights, unstacked


class Score(NamedTuple):
    loss: float = 0.0  # Summed.
    correct: float = 0.0
    targets: float = 0.0


@contextmanager
def _queueing_up_to(memory_bytes: int) -> Iterator[None]:
    """MLX allocates as it queues work, far ahead of the device. Past this it waits instead."""
    before = mx.set_memory_limit(memory_bytes)
    try:
        yield
    finally:
        mx.set_memory_limit(before)


class Stepper:
    """Owns the float32 weights and the optimizer's state. The network only borrows them."""

    def __init__(
        self,
        network: Network,
        settings: RunSettings,
        plan: MemoryPlan,
        team: Team,
        rate_scales: Mapping[str, float] | None = None,
    ) -> None:
        self._network, self._settings, self._plan, self._team = network, settings, plan, team
        self._dtype = compute_dtype(settings)
        self._network.training_mode = TrainingMode(
            settings.dropout or 0.0,
            settings.attention_dropout,
            settings.layer_drop,
            plan.checkpointing,
        )
        weights = trained_weights(self._network)
        self._stacks = plan_stacks(weights)
        self._optimizer = Optimizer(settings, self._stacks, rate_scales or {})
        self.state = self._optimizer.first_state([stacked(s, weights) for s in self._stacks])
        # What the network holds between uses: never evaluated, so it takes no memory.
        self._blanks = {name: mx.zeros(w.shape, self._dtype) for name, w in weights.items()}
        del weights
        self._lent = True
        self._release_weights()
        # Frozen weights become constants of the compiled step, so they must exist by then.
        everything = flattened(network.parameters())
        frozen = [x for name, x in everything.items() if name not in self._blanks]
        mx.eval(self.state, frozen)
        self._memory_ceiling = mx.get_active_memory() + plan.working_bytes
        if machine.backend() == "metal":
            # Metal queues less far ahead, and a tight limit makes it drop buffers it would reuse.
            self._memory_ceiling = plan.limit_bytes
        self._has_lanes = team.size == 1 and suits_lanes(network.architecture, plan.tokens_per_pass)
        self._whole_step = machine.compiled(self._step)
        self._add_pass = machine.compiled(self._accumulate)
        self._apply = machine.compiled(self._optimizer.update)
        self._score_pass = machine.compiled(self._score)

    def advance(self, batch: Batch, step: int, learning_rate: float) -> tuple[mx.array, mx.array]:
        """Starts an update, and returns its loss and gradient norm without waiting for them."""
        with _queueing_up_to(self._memory_ceiling):
            results = self.build(batch, step, learning_rate)
            mx.async_eval(self.state, results)
        return results

    def build(self, batch: Batch, step: int, learning_rate: float) -> tuple[mx.array, mx.array]:
        weight = mx.array(1 / max(batch.scored, 1))  # The mean is over all passes' real targets.
        rates = self._optimizer.rates(step, learning_rate)
        passes = self._team.share(batch).split(self._plan.tokens_per_pass)
        if not self._network.training:
            self._network.train()
        if len(passes) == 1 and self._has_lanes:
            loss, norm = self._step_in_lanes(passes[0], step, weight, rates)
        elif len(passes) == 1 and self._team.size == 1:
            feed, key = feed_of(passes[0]), self._key(step, 0)
            self.state, loss, norm = self._whole_step(self.state, feed, weight, key, rates)
        else:
            loss, *gradients = self._team.sum(self._total_of(passes, step, weight))
            self.state, norm = self._apply(self.state, gradients, rates)
        self._release_weights()
        return loss, norm

    def evaluate(self, batches: Iterable[Batch], weights: Tensors | None = None) -> Score:
        """Scores `weights`, by default those of `model_weights`."""
        self._network.eval()
        weights = self._cast(weights or self.model_weights())
        loss = correct = count = 0.0
        waiting: list[tuple[mx.array, mx.array]] = []
        for batch in batches:
            count += batch.scored
            for part in self._team.share(batch).split(self._plan.tokens_per_pass):
                waiting += self._start_scoring(weights, part)
                while len(waiting) > 1:
                    more, hits = waiting.pop(0)
                    loss, correct = loss + float(more), correct + float(hits)
        for more, hits in waiting:
            loss, correct = loss + float(more), correct + float(hits)
        self._release_weights()
        loss, correct = self._team.add_up(loss, correct)
        return Score(loss, correct, count)

    def lend(self, weights: Tensors | None = None) -> None:
        """Makes the network usable for generation until the next step."""
        self._network.eval()
        self._install(self._cast(weights or self.model_weights()))

    def model_weights(self) -> Tensors:
        return self._named(self._model_slot)

    def resume_state(self) -> Tensors:
        slots = {slot for stack in self.state for slot in stack} - {self._model_slot}
        return {f"{slot}.{name}": x for slot in slots for name, x in self._named(slot).items()}

    def restore(self, model: Tensors, resume_state: Tensors) -> None:
        stored = resume_state | {f"{self._model_slot}.{name}": x for name, x in model.items()}
        for stack, slots in zip(self._stacks, self.state, strict=True):
            for slot, old in slots.items():
                slots[slot] = stacked(stack, stored, f"{slot}.").reshape(old.shape)
            mx.eval(slots)

    def follow_leader(self) -> None:
        for slots in self.state:
            slots.update(zip(list(slots), self._team.from_leader([*slots.values()]), strict=True))
            mx.eval(slots)

    def is_finite(self) -> bool:
        return bool(mx.stack([mx.isfinite(slots["weight"].sum()) for slots in self.state]).all())

    @property
    def _model_slot(self) -> str:
        return "average" if self._settings.average else "weight"

    def _step(
        self, state: State, feed: Feed, weight: mx.array, key: mx.array, rates: Rates
    ) -> tuple[State, mx.array, mx.array]:
        loss, gradients = self._gradients(self._compute_weights(state), feed, weight, key)
        state, norm = self._optimizer.update(state, gradients, rates)
        return state, loss, norm

    def _step_in_lanes(
        self, batch: Batch, step: int, weight: mx.array, rates: Rates
    ) -> tuple[mx.array, mx.array]:
        weights = self._compute_weights(self.state)
        calls = [
            (weights, feed_of(part), weight, self._key(step, index))
            for index, part in enumerate(batch.divide(LANES))
        ]
        losses, gradients = zip(*in_lanes(self._gradients, calls), strict=True)
        totals = [reduce(mx.add, parts) for parts in zip(*gradients, strict=True)]
        self.state, norm = self._optimizer.update(self.state, totals, rates, in_lanes)
        return reduce(mx.add, losses), norm

    def _total_of(self, passes: Sequence[Batch], step: int, weight: mx.array) -> list[mx.array]:
        """The loss, then each stack's gradient, summed over `passes`."""
        weights = self._compute_weights(self.state)
        totals = [mx.array(0.0), *(mx.zeros(w.shape) for w in weights)]
        for index, part in enumerate(passes):
            earlier = totals[0]
            totals = self._add_pass(totals, weights, feed_of(part), weight, self._key(step, index))
            mx.eval(earlier)  # Building a pass overlaps the last one, but their memory does not.
            mx.async_eval(totals)
        return totals

    def _accumulate(
        self,
        totals: list[mx.array],
        weights: list[mx.array],
        feed: Feed,
        weight: mx.array,
        key: mx.array,
    ) -> list[mx.array]:
        loss, gradients = self._gradients(weights, feed, weight, key)
        return [total + more for total, more in zip(totals, (loss, *gradients), strict=True)]

    def _gradients(
        self, weights: list[mx.array], feed: Feed, weight: mx.array, key: mx.array
    ) -> tuple[mx.array, list[mx.array]]:
        def loss_of(weights: list[mx.array]) -> mx.array:
            for stack, array in zip(self._stacks, weights, strict=True):
                self._install(unstacked(stack, array))
            hidden, smoothing = self._hidden(feed), self._settings.label_smoothing
            return training_loss(self._network, hidden, feed.targets, weight, smoothing)

        with drawing_from(key):
            loss, gradients = mx.value_and_grad(loss_of)(weights)
        return loss, gradients

    def _start_scoring(self, weights: Tensors, batch: Batch) -> list[tuple[mx.array, mx.array]]:
        if self._has_lanes:
            return in_lanes(self._score, [(weights, feed_of(part)) for part in batch.divide(LANES)])
        with _queueing_up_to(self._memory_ceiling):
            scores = self._score_pass(weights, feed_of(batch))
            mx.async_eval(scores)
        return [scores]

    def _score(self, weights: Tensors, feed: Feed) -> tuple[mx.array, mx.array]:
        self._install(weights)
        return score(self._network, self._hidden(feed), feed.targets)

    def _hidden(self, feed: Feed) -> mx.array:
        hidden = self._network(feed.inputs, documents=feed.documents).flatten(0, 1)
        return hidden if feed.scored is None else hidden[feed.scored]

    def _key(self, step: int, index: int) -> mx.array:
        entropy = (self._settings.seed, step, index * self._team.size + self._team.rank)
        return mx.array(np.random.SeedSequence(entropy).generate_state(2))

    def _compute_weights(self, state: State) -> list[mx.array]:
        return [slots["weight"].astype(self._dtype) for slots in state]

    def _cast(self, weights: Tensors) -> Tensors:
        return {name: weight.astype(self._dtype) for name, weight in weights.items()}

    def _named(self, slot: str) -> Tensors:
        pairs = zip(self._stacks, self.state, strict=True)
        groups = (unstacked(stack, slots[slot]) for stack, slots in pairs if slot in slots)
        return {name: tensor for group in groups for name, tensor in group.items()}

    def _install(self, weights: Tensors) -> None:
        self._network.update(tree_unflatten(weights))
        self._lent = True

    def _release_weights(self) -> None:
        """A reference left in the network would stop MLX from updating a buffer in place."""
        if self._lent:
            self._install(self._blanks)
        self._lent = False
