"""The head and cross-entropy, a chunk of positions at a time, so the full logits never exist.

`hidden` is (N, C) and `targets` is (N,), with a negative target where nothing is scored.
"""

from collections.abc import Callable, Iterator
from typing import Any, cast

import mlx.core as mx
from mlx.utils import tree_map

from mlxgpt.device import cpu_math, machine
from mlxgpt.model.network import Network, flattened
from mlxgpt.model.recompute import after

LOGITS_PER_CHUNK = 2**26


def token_losses(logits: mx.array, targets: mx.array, smoothing: float = 0.0) -> mx.array:
    """Float32 loss in nats at each position; zero where unscored."""
    classes = mx.maximum(targets, 0)
    if machine.backend() == "cpu":
        logits = logits.astype(mx.float32)
        logits = logits - mx.stop_gradient(logits.max(-1, keepdims=True))
        losses = mx.log(cast(mx.array, cpu_math.exp(logits)).sum(-1)) - _chosen(logits, classes)
    else:
        losses = mx.fast.cross_entropy(logits, classes)
    if smoothing:
        losses = losses + smoothing * (
            _chosen(logits, classes) - logits.astype(mx.float32).mean(-1)
        )
    return mx.where(targets >= 0, losses, 0)


def score(network: Network, hidden: mx.array, targets: mx.array) -> tuple[mx.array, mx.array]:
    """The summed loss, and how many targets were the top prediction."""
    loss, correct = mx.array(0.0), mx.array(0)
    for rows in row_chunks(network, len(targets)):
        logits = network.head(after(hidden[rows], loss, correct) if rows.start else hidden[rows])
        loss = loss + token_losses(logits, targets[rows]).sum()
        correct = correct + (logits.argmax(-1) == targets[rows]).sum()
    return loss, correct


def training_loss(
    network: Network, hidden: mx.array, targets: mx.array, weight: mx.array, smoothing: float = 0.0
) -> mx.array:
    """The summed cross-entropy times `weight`."""

    def of_logits(logits: mx.array, rows: slice) -> mx.array:
        return token_losses(logits, targets[rows], smoothing).sum() * weight

    return chunked_loss(network, hidden, of_logits)


def token_logprobs(network: Network, hidden: mx.array, targets: mx.array) -> mx.array:
    """The float32 log-probability of each target; zero where unscored.

    It serves losses in which a token's weight depends on other tokens. Those are not known until
    every chunk is done, so the backward pass computes each chunk's logits again.
    """
    head = network.head_module
    chunks = list(row_chunks(network, len(hidden)))
    if len(chunks) == 1:
        return -token_losses(network.head(hidden), targets)

    @mx.custom_function
    def logprobs(weights: Any, hidden: mx.array) -> mx.array:
        head.update(weights)
        parts = list[mx.array]()
        for rows in chunks:
            logits = network.head(after(hidden[rows], *parts[-1:]))
            parts.append(-token_losses(logits, targets[rows]))
        return mx.concatenate(parts)

    @logprobs.vjp
    def gradients(inputs: Any, cotangent: mx.array, _: mx.array) -> Any:
        def of_logits(logits: mx.array, rows: slice) -> mx.array:
            return -(token_losses(logits, targets[rows]) * cotangent[rows]).sum()

        def weighted(weights: Any, hidden: mx.array) -> mx.array:
            head.update(weights)
            return chunked_loss(network, after(hidden, cotangent), of_logits)

        held = head.trainable_parameters()
        result = mx.grad(weighted, (0, 1))(*inputs)
        head.update(held)
        return result

    weights = head.trainable_parameters()
    result = cast(mx.array, logprobs(weights, hidden))
    head.update(weights)
    return result


def chunked_loss(
    network: Network,
    hidden: mx.array,
    of_logits: Callable[[mx.array, slice], mx.array],
    tables: int = 1,
) -> mx.array:
    """The sum of `of_logits(logits, rows)` over chunks of rows. For `tables`, see `row_chunks`.

    It is differentiable in `hidden` and the head's weights, and in nothing that `of_logits` holds.
    """
    head = network.head_module
    chunks = list(row_chunks(network, len(hidden), tables))

    def chunk_loss(weights: Any, hidden: mx.array, rows: slice) -> mx.array:
        head.update(weights)
        return of_logits(network.head(hidden), rows)

    if len(chunks) == 1:
        return chunk_loss({}, hidden, chunks[0])

    @mx.custom_function
    def loss_with_gradients(weights: Any, hidden: mx.array) -> Any:
        # Taking each chunk's gradient at once frees its logits without computing them twice.
        loss, by_hidden = mx.array(0.0), list[mx.array]()
        by_weights = tree_map(lambda _: mx.array(0.0), weights)
        for rows in chunks:
            part = after(hidden[rows], loss, by_hidden[-1]) if rows.start else hidden[rows]
            value, (more, gradient) = mx.value_and_grad(chunk_loss, (0, 1))(weights, part, rows)
            by_weights = tree_map(lambda total, g: total + g.astype(mx.float32), by_weights, more)
            by_hidden.append(after(gradient, *flattened(by_weights).values()))
            loss = loss + value
        by_weights = tree_map(lambda g, w: g.astype(w.dtype), by_weights, weights)
        return loss, by_weights, mx.concatenate(by_hidden)

    @loss_with_gradients.vjp
    def scale_gradients(_: Any, cotangents: Any, outputs: Any) -> Any:
        return tree_map(lambda g: g * cotangents[0].astype(g.dtype), tuple(outputs[1:]))

    weights = head.trainable_parameters()
    loss: mx.array = cast(Any, loss_with_gradients(weights, hidden))[0]
    head.update(weights)
    return loss


def chunk_rows(vocab_size: int) -> int:
    return max(LOGITS_PER_CHUNK // vocab_size // 64 * 64, 1)


def _chosen(logits: mx.array, classes: mx.array) -> mx.array:
    return mx.take_along_axis(logits, classes[..., None], -1).squeeze(-1).astype(mx.float32)


def row_chunks(network: Network, count: int, tables: int = 1) -> Iterator[slice]:
    """`tables` is how many arrays the size of a chunk's logits the caller holds at once."""
    size = max(chunk_rows(network.architecture.vocab_size) // tables, 1)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
