"""Chooses tokens from logits, on the device and without sorting the vocabulary."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import mlx.core as mx

from mlxgpt.machine import compiled
from mlxgpt.sampling import Sampling

_BINS = 1024
_DEEPEST = 32.0  # Nats below the likeliest token. Anything rarer is never drawn in float32.
_MASS_UNITS = 2**30  # Probabilities are summed as integers, so the order of adding cannot matter.


def choose(logits: mx.array, options: Sequence[Sampling], draws: list[list[float]]) -> mx.array:
    """A token for each of (rows, width, vocabulary) logits, given a draw in [0, 1) for each.

    The draws come from the host, so a row's tokens depend neither on its batch nor on MLX's
    random state. Where the logits hold NaN or infinity the token is -1,
    which is still safe to look up in an embedding.
    """
    if all(row.greedy for row in options):
        return _kernel(None)(logits)
    filters = any(row.top_k for row in options), any(row.top_p < 1 for row in options)
    vocabulary = logits.shape[-1]
    knobs = [
        [1 / row.temperature, min(row.top_k or vocabulary, vocabulary), row.top_p, row.min_p]
        if not row.greedy
        else [1.0, vocabulary, 1.0, 1.0]  # A min-p of 1 and a draw of 0 give the first maximum.
        for row in options
    ]
    draws = [[0.0] * len(at) if row.greedy else at for row, at in zip(options, draws, strict=True)]
    return _kernel(filters)(logits, mx.array(knobs, mx.float32), mx.array(draws, mx.float32))


@cache
def _kernel(filters: tuple[bool, bool] | None) -> Callable[..., mx.array]:
    return compiled(_likeliest) if filters is None else compiled(partial(_drawn, *filters))


def _likeliest(logits: mx.array) -> mx.array:
    return _checked(mx.argmax(logits, axis=-1), logits.max(axis=-1))


def _checked(tokens: mx.array, peaks: mx.array) -> mx.array:
    return mx.where(mx.abs(peaks) < mx.inf, tokens.astype(mx.int32), -1)


def _drawn(
    uses_top_k: bool, uses_top_p: bool, logits: mx.array, knobs: mx.array, draws: mx.array
) -> mx.array:
    sharpness, top_k, top_p, min_p = (knobs[:, column, None, None] for column in range(4))
    peaks = logits.max(axis=-1, keepdims=True).astype(mx.float32)
    depths = (peaks - logits.astype(mx.float32)) * sharpness
    weights = mx.exp(-depths)
    if uses_top_k:
        ones = mx.ones(depths.shape, mx.int32)
        weights = mx.where(_shallowest(depths, ones, top_k.astype(mx.int32)), weights, 0)
    if uses_top_p:
        mass = mx.round(weights * (_MASS_UNITS / weights.sum(-1, keepdims=True))).astype(mx.int32)
        kept = _shallowest(depths, mass, mx.maximum(top_p * _MASS_UNITS, 1).astype(mx.int32))
        weights = mx.where(kept | (top_p == 1), weights, 0)
    weights = mx.where((weights >= min_p) | (depths == 0), weights, 0)
    # A parallel running sum can wobble, so tokens of no weight are ruled out by name.
    running = mx.where(weights > 0, mx.cumsum(weights, axis=-1), -1)
    reached = running >= draws[..., None] * running.max(axis=-1, keepdims=True)
    return _checked(mx.argmax(reached.astype(mx.uint8), axis=-1), peaks[..., 0])


def _shallowest(depths: mx.array, amounts: mx.array, wanted: mx.array) -> mx.array:
    """Marks the tokens, from the likeliest down, until their amounts add up to `wanted`.

    Two histograms find the cut, the second within one bin of the first. Tokens within
    _DEEPEST / _BINS² = 0.00003 nats of it count as ties, and are kept.
    """
    fine = mx.where(depths < _DEEPEST, depths * (_BINS**2 / _DEEPEST), _BINS**2 - 1)
    level = fine.astype(mx.int32)
    coarse = level // _BINS
    cut = _bin_reaching(coarse, amounts, wanted) * _BINS
    within = mx.clip(level - cut, 0, _BINS - 1)
    cut = cut + _bin_reaching(within, mx.where(level < cut + _BINS, amounts, 0), wanted)
    return level <= cut


def _bin_reaching(bins: mx.array, amounts: mx.array, wanted: mx.array) -> mx.array:
    rows, width, _ = bins.shape
    first_bins = mx.arange(rows * width).reshape(rows, width, 1) * _BINS
    totals = mx.zeros(rows * width * _BINS, mx.int32).at[first_bins + bins].add(amounts)
    return (totals.reshape(rows, width, _BINS).cumsum(axis=-1) < wanted).sum(-1, keepdims=True)


def top_tokens(scores: mx.array, count: int) -> mx.array:
    """The indices of the `count` highest scores along the last axis, highest first.

    They all lie in the `count` blocks with the highest maxima, so only those are sorted.
    """
    *leading, size = scores.shape
    block = 64
    if size <= 2 * block * count:
        return mx.argsort(-scores, axis=-1)[..., :count]
    padding = [(0, 0)] * len(leading) + [(0, -size % block)]
    padded = mx.pad(scores, padding, constant_values=-mx.inf)
    best_blocks = mx.argsort(-padded.reshape(*leading, -1, block).max(-1), axis=-1)[..., :count]
    in_order = mx.sort(best_blocks, axis=-1)  # So that ties go to the lowest index.
    places = (in_order[..., None] * block + mx.arange(block, dtype=mx.uint32)).flatten(-2)
    order = mx.argsort(-mx.take_along_axis(padded, places, axis=-1), axis=-1)[..., :count]
    return mx.take_along_axis(places, order, axis=-1)


def log_probabilities(logits: mx.array) -> mx.array:
    logits = logits.astype(mx.float32)
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)
