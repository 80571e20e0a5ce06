"""Feeds tokens to a network through its cache."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self

import mlx.core as mx
import mlx.nn as nn

from mlxgpt.device.machine import backend, compiled, compute_dtype
from mlxgpt.errors import InputError
from mlxgpt.integers import power_of_two, round_up
from mlxgpt.metal import forward_only
from mlxgpt.model.cache import Arrays, Cache, RecurrentInputs, Step, capacity_for
from mlxgpt.model.linear import Linear
from mlxgpt.model.network import Network, flattened
from mlxgpt.model.quantized_cache import quantized

PROMPT_CHUNK = 512  # Tokens read at once. Between chunks, other requests step and cancels land.
_LONG_CHUNK = 2048


class RowCache(Protocol):
    """What the engine needs of a cache, be it a `Cache` of ours or mlx-lm's `States`."""

    reach: float  # How many of the newest tokens it can always take back.

    @property
    def lengths(self) -> tuple[int, ...]: ...

    @property
    def arrays(self) -> list[mx.array]: ...

    def bytes_for(self, tokens: int) -> int: ...

    def mark(self) -> None: ...

    def can_rewind(self, to: int) -> bool: ...

    def rewind(self, to: int) -> None: ...

    def checkpoint(self) -> Self: ...

    def restore(self, checkpoint: Self) -> None: ...

    def park(self, rows: Sequence[int]) -> None: ...

    def select(self, rows: Sequence[int]) -> Self: ...

    def row(self, row: int, most_tokens: int | None = None) -> Self: ...

    def put(self, rows: Sequence[int], other: Self) -> None: ...


class Runner(Protocol):
    network: Network
    fixed_shapes: bool  # Each new number of rows or tokens costs a compilation.
    can_draft: bool  # It can take back draft tokens that turn out wrong.
    pass_tokens: int  # The most that it should be given to read at once, padding included.
    pass_padding: int  # How much padding costs less than another pass.

    def new_cache(self) -> RowCache: ...

    def read(self, cache: Any, ids: Sequence[int]) -> None:
        """Add up to `pass_tokens` tokens to a cache of one row."""

    def read_rows(self, cache: Any, rows: Sequence[Sequence[int]]) -> RowCache:
        """A cache with each of `rows` after what a cache of one row holds."""

    def logits(self, cache: Any, ids: mx.array) -> mx.array:
        """Add (rows, width) tokens to the cache, and give (rows, width, vocabulary) logits.

        The device may still be computing `ids`. The logits are lazy, though their work may begin.
        """


def runner_for(network: Network, kv_bits: int | None = None) -> Runner:
    if network.has_layer_caches:
        return CachedRunner(network, kv_bits)
    if kv_bits:
        raise InputError(f"--kv-bits does not apply to {network.architecture.family} models.")
    return StatefulRunner(network)


def runner_in_training(network: Network) -> Runner:
    """It reads the network's weights anew at each step, so they may change between requests."""
    if network.has_layer_caches:
        return CachedRunner(network, weights_change=True)
    return StatefulRunner(network)


def read_all(runner: Runner, cache: RowCache, ids: Sequence[int]) -> None:
    for start in range(0, len(ids), runner.pass_tokens):
        runner.read(cache, ids[start : start + runner.pass_tokens])


class CachedRunner:
    """Runs our own model definition. On a GPU, a step replays one compiled graph.

    Unless its weights change, the network must be its own copy, since it may replace layers.
    """

    can_draft = True

    def __init__(
        self, network: Network, kv_bits: int | None = None, weights_change: bool = False
    ) -> None:
        self.network = network = network.with_kv_bits(kv_bits)
        self.fixed_shapes = backend() != "cpu"
        if self.fixed_shapes and not weights_change:
            streamline(network)
        inputs = network.state if weights_change else None
        self._compiled_step = compiled(partial(_step_logits, network), inputs)
        # On CUDA a pass costs its launches. Elsewhere, arithmetic soon outweighs reading weights,
        # unless each expert gets only a few of the tokens.
        arch, on_cuda = network.architecture, backend() == "cuda"
        is_sparse = self.fixed_shapes and 2 * arch.active_parameters < arch.parameters
        self.pass_tokens = _LONG_CHUNK if on_cuda or is_sparse else PROMPT_CHUNK
        padding = _LONG_CHUNK if on_cuda else 32
        self.pass_padding = padding if self.new_cache().reach else 0
        self._halfway: Arrays = ()  # Of the last step.

    def new_cache(self) -> Cache:
        return _new_cache(self.network)

    def read(self, cache: Cache, ids: Sequence[int]) -> None:
        (start,), width = cache.lengths, len(ids)
        is_padded = backend() == "cuda"  # cuDNN plans every new shape of attention, which is slow.
        if is_padded:
            # After a long history each padded token is dear, so a turn gets few of them.
            is_short = width <= _LONG_CHUNK // 2 and cache.reach == math.inf
            width = round_up(width, 32) if is_short else max(32, power_of_two(width))
            width = min(width, self.network.architecture.context - start)
            cache.mark()
        cache.reserve(width)
        # Whole chunks come in few shapes, so there a plan pays: its attention is the quicker.
        is_planned = width == _LONG_CHUNK and start % width == 0
        padded = mx.array([[*ids, *[0] * (width - len(ids))]])
        self._run(cache, padded, is_padded and not is_planned, starts_early=self.fixed_shapes)
        cache.rewind(start + len(ids))
        mx.eval(cache.arrays)

    def read_rows(self, cache: Cache, rows: Sequence[Sequence[int]]) -> Cache:
        (start,), width = cache.lengths, max(map(len, rows))
        if not width:
            return cache.select([0] * len(rows))
        padded = list(rows)
        if is_padded := backend() == "cuda" and self.pass_padding > 0:
            width = min(max(32, power_of_two(width)), self.network.architecture.context - start)
            padded += [[]] * (power_of_two(len(rows)) - len(rows))
            cache = cache.select([0] * len(padded))
            cache.reserve(width)
        else:
            cache = cache.forked(len(rows), width)
        ids = mx.array([[*row, *[0] * (width - len(row))] for row in padded])
        self._run(cache, ids, fixed_shapes=is_padded)
        cache.trim([start + len(row) for row in padded])
        cache = cache.select(range(len(rows)))
        mx.eval(cache.arrays)
        return cache

    def logits(self, cache: Cache, ids: mx.array) -> mx.array:
        """MLX copies a cache to write to it, if work that reads it has not ended. So each half of
        a step waits for that half of the last one, while the other half keeps the device busy."""
        last, self._halfway = self._halfway, ()  # A step that fails must not fail the next.
        mx.eval(last)
        logits, halfway = self.lazy_step(cache, ids)
        mx.async_eval(halfway)
        self._halfway = halfway
        mx.eval(ids)
        return logits

    def lazy_step(self, cache: Cache, ids: mx.array) -> tuple[mx.array, Arrays]:
        """The logits, and on a GPU `Step.halfway`."""
        cache.reserve(ids.shape[1])
        if not self.fixed_shapes:
            return self.network.head(self._run(cache, ids, fixed_shapes=False)), ()
        before = [layer.arrays for layer in cache.layers]
        in_window = mx.array(held) if (held := cache.in_window) else None
        logits, halfway, after, recurrent_inputs = self._compiled_step(
            ids, mx.array(cache.lengths), in_window, before, cache.is_marked
        )
        for layer, arrays in zip(cache.layers, after, strict=True):
            layer.arrays = arrays
        cache.advance(ids.shape[1], recurrent_inputs)
        return logits, halfway

    def _run(
        self, cache: Cache, ids: mx.array, fixed_shapes: bool, starts_early: bool = False
    ) -> mx.array:
        def counts(by_row: tuple[int, ...]) -> int | mx.array:
            return mx.array(by_row) if fixed_shapes or len(set(by_row)) > 1 else by_row[0]

        width = ids.shape[1]
        in_window = counts(held) if (held := cache.in_window) else None
        longest = None if fixed_shapes else max(cache.lengths) + width
        step = Step(cache.layers, counts(cache.lengths), width, in_window, longest, starts_early)
        hidden = self.network(ids, cache=step)
        cache.advance(width, step.recurrent_inputs)
        return hidden


def _new_cache(network: Network) -> Cache:
    cache: Cache = network.new_cache()
    return cache if network.kv_bits is None else quantized(cache, network.kv_bits)


def _step_logits(
    network: Network,
    ids: mx.array,
    lengths: mx.array,
    in_window: mx.array | None,
    arrays: list[Arrays],
    is_marked: bool,
) -> tuple[mx.array, Arrays, list[Arrays], RecurrentInputs]:
    """A pure function of the caches' arrays, so that it can be compiled."""
    layers = _new_cache(network).layers
    for layer, own in zip(layers, arrays, strict=True):
        layer.arrays = own
    step = Step(layers, lengths, ids.shape[1], in_window)
    with forward_only():
        logits = network.head(network(ids, cache=step))
    after = [layer.arrays for layer in layers]
    return logits, step.halfway, after, step.recurrent_inputs if is_marked else {}


@dataclass
class States:
    """One opaque state per row. It may be recurrent, so it is never padded or rewound."""

    states: list[Any]
    lengths: tuple[int, ...]
    bytes_per_token: int
    reach: float = 0

    @property
    def arrays(self) -> list[mx.array]:
        started = [state for state, length in zip(self.states, self.lengths, strict=True) if length]
        leaves = flattened([[layer.state for layer in state] for state in started])
        return [leaf for leaf in leaves.values() if isinstance(leaf, mx.array)]

    def bytes_for(self, tokens: int) -> int:
        return capacity_for(tokens) * self.bytes_per_token

    def mark(self) -> None:
        """It is never given draft tokens."""

    def can_rewind(self, to: int) -> bool:
        return to == self.lengths[0]

    def rewind(self, to: int) -> None:
        assert self.can_rewind(to)

    def checkpoint(self) -> Self:
        return self.select([0])

    def restore(self, checkpoint: Self) -> None:
        self.states, self.lengths = checkpoint.select([0]).states, checkpoint.lengths

    def park(self, rows: Sequence[int]) -> None:
        """Its rows share no array, so an idle one holds up no other."""

    def select(self, rows: Sequence[int]) -> Self:
        states = [copy.deepcopy(self.states[row]) for row in rows]  # Buffers are shared.
        return replace(self, states=states, lengths=tuple(self.lengths[row] for row in rows))

    def row(self, row: int, most_tokens: int | None = None) -> Self:
        return self.select([row])

    def put(self, rows: Sequence[int], other: Self) -> None:
        lengths = list(self.lengths)
        for row, state, length in zip(rows, other.states, other.lengths, strict=True):
            self.states[row], lengths[row] = state, length
        self.lengths = tuple(lengths)


class StatefulRunner:
    """Runs a network that keeps its own kind of cache, one row after another."""

    fixed_shapes = can_draft = False
    pass_tokens = pass_padding = PROMPT_CHUNK

    def __init__(self, network: Network) -> None:
        self.network = network

    def new_cache(self) -> States:
        shape = self.network.architecture
        per_token = 2 * shape.layers * shape.kv_heads * shape.head_dim * compute_dtype().size
        return States([self.network.new_cache()], (0,), per_token)

    def read(self, cache: States, ids: Sequence[int]) -> None:
        self.network(mx.array([list(ids)]), cache=cache.states[0])
        cache.lengths = (cache.lengths[0] + len(ids),)
        mx.eval(cache.arrays)

    def read_rows(self, cache: States, rows: Sequence[Sequence[int]]) -> States:
        whole = cache.select([0] * len(rows))
        for row, ids in enumerate(rows):
            alone = cache.select([0])
            read_all(self, alone, ids)
            whole.put([row], alone)
        return whole

    def logits(self, cache: States, ids: mx.array) -> mx.array:
        cache.lengths = tuple(length + ids.shape[1] for length in cache.lengths)
        rows = [self.network(ids[row, None], cache=state) for row, state in enumerate(cache.states)]
        return self.network.head(mx.concatenate(rows))


def streamline(network: nn.Module) -> None:
    """Only for a network whose weights will not change."""
    for module in network.modules():
        for name, layer in list(module.items()):
            if type(layer) in (nn.Linear, Linear):
                module[name] = _FixedLinear(layer)
    mx.eval(network.state)


class _FixedLinear(nn.Module):
    """Spares a transpose, and a lone row two reshapes. The views share the layer's memory."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer
        lead = () if isinstance(layer, Linear) else (None,)  # Our model's tokens come as rows.
        self.matrix = layer.weight.T[(*lead, ...)]
        self.bias = layer.bias[(*lead, None)] if "bias" in layer else None

    def __call__(self, x: mx.array) -> mx.array:
        if x.shape[:-2] != self.matrix.shape[:-2]:
            return self.layer(x)
        if self.bias is None:
            return x @ self.matrix
        if backend() == "cuda":  # Its fused form takes longer to launch than these two.
            return x @ self.matrix + self.bias
        return mx.addmm(self.bias, x, self.matrix)
