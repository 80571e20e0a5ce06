"""Biases and penalties against repetition, kept on the device so that no step waits for them."""

from collections.abc import Sequence

import mlx.core as mx

from mlxgpt.sampling import Sampling


class Penalties:
    def __init__(self, sampling: Sampling, prompt: Sequence[int], vocabulary: int) -> None:
        self._sampling = sampling
        self._bias = mx.zeros(vocabulary)
        if biases := sampling.logit_bias:
            self._bias[mx.array(list(biases))] = mx.array(list(biases.values()))
        self._in_prompt = mx.zeros(vocabulary, mx.bool_)
        self._in_prompt[mx.array(list(set(prompt)))] = True
        self._counts = mx.zeros(vocabulary)  # Of each token in the answer.

    def apply(self, logits: mx.array) -> mx.array:
        logits, options = logits.astype(mx.float32), self._sampling
        if (penalty := options.repetition_penalty) != 1:
            lowered = mx.where(logits > 0, logits / penalty, logits * penalty)
            logits = mx.where(self._in_prompt | (self._counts > 0), lowered, logits)
        if options.presence_penalty or options.frequency_penalty:
            logits -= options.presence_penalty * (self._counts > 0)
            logits -= options.frequency_penalty * self._counts
        return logits + self._bias if options.logit_bias else logits

    def count(self, token: mx.array) -> None:
        if self._sampling.penalizes:
            self._counts = self._counts + (mx.arange(self._counts.size) == token)
