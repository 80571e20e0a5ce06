"""Scoring held-out data: a fixed sample of it during a run, and all of it at the end."""

from collections.abc import Callable
from itertools import takewhile

from mlxgpt.data.batch import Batches
from mlxgpt.model.trees import Tensors
from mlxgpt.training.scoring import Score, Scorer

_SAMPLE_SHARE = 0.15  # Of the tokens trained on between evaluations: about 5% of the time.
_LEAST_SAMPLE_TOKENS = 8192


def sample_stride(held_out_tokens: int, tokens_between_evaluations: int) -> int:
    wanted = max(_SAMPLE_SHARE * tokens_between_evaluations, _LEAST_SAMPLE_TOKENS)
    return max(int(held_out_tokens / wanted), 1)


class Validator:
    """The sample is every `stride`-th batch, so that its scores compare across a run."""

    def __init__(self, scorer: Scorer, batches: Batches, stride: int) -> None:
        self._scorer, self._batches, self._stride = scorer, batches, stride
        self._sample = [b for i, b in enumerate(batches.validation()) if i % stride == 0]

    def __bool__(self) -> bool:
        return any(batch.scored for batch in self._sample)

    @property
    def rough_tokens(self) -> int:
        return self._stride * sum(batch.tokens for batch in self._sample)

    def sample(self, weights: Tensors | None = None) -> Score:
        return self._scorer.evaluate(self._sample, weights)

    def whole_loss(
        self, sample: Score, weights: Tensors | None, gives_up: Callable[[], bool]
    ) -> float | None:
        """The mean loss on everything, given the same weights' score on the sample."""
        others = (b for i, b in enumerate(self._batches.validation()) if i % self._stride)
        rest = self._scorer.evaluate(takewhile(lambda _: not gives_up(), others), weights)
        return None if gives_up() else (sample.loss + rest.loss) / (sample.targets + rest.targets)
