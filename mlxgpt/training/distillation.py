"""Learning from a teacher: from its distribution over each next token, or else from its text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import mlx.core as mx
import numpy as np

from mlxgpt.data.tokens.batch import Batch
from mlxgpt.data.tokens.packing import Encoded
from mlxgpt.data.tokens.sharing import Group
from mlxgpt.infer.engine import Engine
from mlxgpt.infer.likelihoods import continuation
from mlxgpt.infer.runner import runner_in_training
from mlxgpt.infer.scoring import Feed, scored_states
from mlxgpt.metal import forward_only
from mlxgpt.model.loss import chunked_loss, row_chunks
from mlxgpt.model.network import Network, Tensors
from mlxgpt.model.recompute import after
from mlxgpt.settings.finetune import FinetuneSettings
from mlxgpt.store.bundle import Bundle
from mlxgpt.training.likelihoods import answers_in
from mlxgpt.training.next_token import NextToken
from mlxgpt.training.objective import Objective, Trainee
from mlxgpt.training.rollouts import Prompt, Rollout, roll_out

_TABLES = 4  # Two models' logits and log-probabilities are held at once.

Fill = Callable[[Sequence[Group]], Batch]


@dataclass(frozen=True)
class Teacher:
    open: Callable[[], Bundle]  # Not called for a plan, which fetches no weights.
    bytes: int  # Its weights, and what using it holds besides.


class Divergence(Objective):
    """KL(teacher ‖ student) at each scored position of the data's own answers or text."""

    best_by: tuple[str, Literal["min", "max"]] = "loss", "min"
    reports: tuple[str, ...] = ()

    def __init__(self, teacher: Teacher) -> None:
        self._teacher, self.held_bytes = teacher, teacher.bytes

    def begin(self, trainee: Trainee, stops: Callable[[], bool]) -> None:
        self._trainee, self._teachers_network = trainee, self._teacher.open().network
        mx.eval(self._teachers_network.eval().state)  # They become constants of the compiled step.

    def count(self, batch: Batch) -> int:
        return batch.scored

    def loss(self, network: Network, feed: Feed, weight: mx.array) -> tuple[mx.array, Tensors]:
        taught = self._teachers_states(feed)

        def of_logits(logits: mx.array, rows: slice) -> mx.array:
            ours, theirs = self._logprobs(logits, taught[rows])
            return (self._divergences(ours, theirs) * (feed.targets[rows] >= 0)).sum() * weight

        loss = chunked_loss(network, scored_states(network, feed), of_logits, _TABLES)
        return loss, {name: feed.extras[name].sum() * weight for name in self.reports}

    def measure(self, network: Network, feed: Feed) -> Tensors:
        taught, hidden = self._teachers_states(feed), scored_states(network, feed)
        loss = agreed = mx.array(0.0)
        for rows in row_chunks(network, len(hidden), _TABLES):
            logits = network.head(after(hidden[rows], loss, agreed))
            ours, theirs = self._logprobs(logits, taught[rows])
            is_scored = feed.targets[rows] >= 0
            loss = loss + (self._divergences(ours, theirs) * is_scored).sum()
            agreed = agreed + ((ours.argmax(-1) == theirs.argmax(-1)) * is_scored).sum()
        sums = {name: feed.extras[name].sum() for name in self.reports}
        return sums | {"loss": loss, "accuracy": agreed, "teacher_agreement": agreed}

    def _divergences(self, ours: mx.array, theirs: mx.array) -> mx.array:
        return _kl(theirs, ours)

    def _teachers_states(self, feed: Feed) -> mx.array:
        with forward_only():
            return scored_states(self._teachers_network, feed)

    def _logprobs(self, logits: mx.array, taught: mx.array) -> tuple[mx.array, mx.array]:
        """The student's and the teacher's, over the tokens that both have rows for."""
        with forward_only():  # Held back, or MLX would make every chunk's logits at once.
            theirs = self._teachers_network.head(after(taught, mx.stop_gradient(logits)))
        shared = min(logits.shape[-1], theirs.shape[-1])
        first, second = (x[:, :shared].astype(mx.float32) for x in (logits, theirs))
        return _log_softmax(first), _log_softmax(second)


class OnPolicy(Divergence):
    """KL(student ‖ teacher) on answers that the student has just sampled (Agarwal et al., 2023).

    The batches that it is given only say which prompts to answer, by their extra `answer`.
    """

    reports = ("tokens_per_answer",)

    def __init__(
        self, teacher: Teacher, student: Bundle, prompts: Sequence[Prompt], fill: Fill, seed: int
    ) -> None:
        super().__init__(teacher)
        self._student, self._prompts, self._fill, self._seed = student, prompts, fill, seed
        self._runner = runner_in_training(student.network)

    def prepare(self, batch: Batch, step: int | None, weights: Tensors | None = None) -> Batch:
        numbers, entropy = answers_in(batch).tolist(), (self._seed, 0 if step is None else step + 1)
        asks = [self._prompts[number].sampled(*entropy, number) for number in numbers]
        with self._trainee.lent(weights):
            rollouts = roll_out(self._student, self._runner, asks)
        answers = [rollout.written for rollout in rollouts]
        length = np.float32(np.mean([len(rollout.ids) for rollout in rollouts]))
        examples = (
            replace(
                continuation(prompt + ids, len(ids)),
                extras={"tokens_per_answer": np.full(len(ids), length)},
            )
            for (prompt, _), ids in zip(asks, answers, strict=True)
        )
        return self._fill([[example] for example in examples])

    def _divergences(self, ours: mx.array, theirs: mx.array) -> mx.array:
        return _kl(ours, theirs)


class TeachersText(NextToken):
    """Cross-entropy on the teacher's likeliest answers, for one that reads other tokens.

    Its batches are like those of `OnPolicy`. `prompts` are in the teacher's tokens, and `encode`
    turns the answer to one of them into the student's.
    """

    def __init__(
        self,
        teacher: Teacher,
        prompts: Sequence[Prompt],
        encode: Callable[[int, Rollout], list[Encoded]],
        fill: Fill,
        settings: FinetuneSettings,
    ) -> None:
        super().__init__(settings)
        self._teacher, self.held_bytes = teacher, teacher.bytes
        self._prompts, self._encode, self._fill = prompts, encode, fill
        self._answers: dict[int, list[Encoded]] = {}

    def begin(self, trainee: Trainee, stops: Callable[[], bool]) -> None:
        self._bundle = self._teacher.open()
        self._runner = Engine(self._bundle).runner()

    def prepare(self, batch: Batch, step: int | None, weights: Tensors | None = None) -> Batch:
        numbers = answers_in(batch).tolist()
        if new := [number for number in numbers if number not in self._answers]:
            asks = [self._prompts[number].greedy() for number in new]
            rollouts = roll_out(self._bundle, self._runner, asks)
            self._answers.update(zip(new, map(self._encode, new, rollouts), strict=True))
        return self._fill([self._answers[number] for number in numbers])


def _log_softmax(logits: mx.array) -> mx.array:
    return logits - mx.logsumexp(logits, -1, keepdims=True)


def _kl(logprobs: mx.array, others: mx.array) -> mx.array:
    return (mx.exp(logprobs) * (logprobs - others)).sum(-1)
