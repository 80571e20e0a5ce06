"""What training and generation need of a network, be it ours or another library's."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, cast

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from mlxgpt import metal
from mlxgpt.architecture import Architecture, Parts
from mlxgpt.device import machine
from mlxgpt.metal import Lineage, Positions, Tree
from mlxgpt.model.adapter import AdapterSet
from mlxgpt.model.cache import Step
from mlxgpt.model.linear import rows_of

Tensors = dict[str, mx.array]


def flattened(tree: object) -> Tensors:
    """Each leaf under its dotted path, as in `blocks.0.mlp.up.weight`."""
    return dict(tree_flatten(tree))


def _state() -> mx.array:
    return cast(Sequence[mx.array], mx.random.state)[0]


def present_key() -> mx.array:
    """The key from which `drawing_from` repeats the next draws."""
    return mx.array(_state())


@contextmanager
def drawing_from(key: mx.array) -> Iterator[None]:
    """Keyless `mx.random` calls in this block follow from `key`; the caller's state returns."""
    before = present_key()
    # The state refuses item assignment, but its one array can be overwritten.
    _state()[...] = key
    try:
        yield
    finally:
        _state()[...] = before


def drop(x: mx.array, rate: float, shape: tuple[int, ...] | None = None) -> mx.array:
    """Zero a share `rate` of the entries (or of the slices that `shape` broadcasts over)."""
    if not rate:
        return x
    return (
        metal.dropout(x, rate)
        if shape is None
        else x * metal.dropout(mx.ones(shape, x.dtype), rate)
    )


@dataclass
class Trace:
    """Filled by an uncached forward pass."""

    with_attention: bool = True
    hidden: list[mx.array] = field(default_factory=list)  # The embedding, then each block's output.
    attention: dict[int, mx.array] = field(default_factory=dict)  # (B, H, T, T), by layer.


@dataclass(frozen=True)
class TrainingMode:
    """Applies only while `network.training` is set."""

    dropout: float = 0.0
    attention_dropout: float = 0.0
    layer_drop: float = 0.0
    recomputed_blocks: int = 0  # The first ones, which keep no activations.


class Dropout(NamedTuple):
    rate: float
    seed: mx.array | None


@dataclass(frozen=True)
class Pass:
    """What every block shares during one forward pass."""

    shape: tuple[int, ...]  # (B, T)
    positions: Positions
    documents: mx.array | None
    tree: Tree | None
    lineage: Lineage | None  # The same, for recurrent mixers. None with a cache.
    cache: Step | None
    trace: Trace | None
    mode: TrainingMode
    seeds: Sequence[mx.array]  # For dropout: the embedding's, then two for each block.
    wanted: mx.array | None = None  # The flat positions whose results are needed; None is all.
    kv_bits: int | None = None  # For a pass with no cache. See `Network.with_kv_bits`.
    # By layer, the keys and values that later layers use as well.
    keys: dict[int, tuple[mx.array, mx.array]] = field(default_factory=dict)

    def dropout(self, place: int) -> Dropout:
        return Dropout(self.mode.dropout, self.seeds[place] if self.seeds else None)


class Network(nn.Module):
    architecture: Architecture  # For one of mlx-lm's, only the dimensions hold.
    packs = True  # Whether `documents` keeps examples in one row apart.
    has_dropout = True  # Whether it follows the three rates of its `training_mode`.
    has_layer_caches = True  # Whether `new_cache` gives our `Cache`, or a state that is opaque.
    can_export = True  # Whether its weights' names in transformers are known.
    training_mode = TrainingMode()
    kv_bits: int | None = None

    def __init__(self) -> None:
        super().__init__()
        self.adapter_set = AdapterSet()

    def __call__(
        self,
        ids: mx.array,
        *,
        documents: mx.array | None = None,
        tree: Tree | None = None,
        positions: Positions | None = None,
        cache: Any = None,
        trace: Trace | None = None,
    ) -> mx.array:
        """Hidden states (B, T, C) of `ids` (B, T), ready for `head`.

        `documents` keeps the examples in a row apart. Where they share prefixes, give a `tree`.
        """
        raise NotImplementedError

    def states_at(self, places: mx.array | None, ids: mx.array, **layout: Any) -> mx.array:
        """Hidden states (N, C) at these flat positions, which may repeat, or else at all."""
        hidden = self(ids, **layout).flatten(0, 1)
        return hidden if places is None else rows_of(hidden, places)

    def head(self, hidden: mx.array) -> mx.array:
        raise NotImplementedError

    def new_cache(self) -> Any:
        """For one row that has read nothing."""
        raise NotImplementedError

    def with_kv_bits(self, bits: int | None) -> Self:
        """The same layers, which with no cache round keys and values as a cache of `bits` would."""
        if bits == self.kv_bits:
            return self
        other = copy.copy(self)
        other.kv_bits = bits
        return other

    def matrix_parts(self) -> dict[str, Parts]:
        """The matrices that stack several published ones."""
        return {}

    @property
    def loops_over_tokens(self) -> bool:
        """Whether its training pass runs separate operations for every token."""
        return False

    def traced_bytes_per_token(self, length: int) -> float:
        """What the blocks keep for the backward pass, where the layers' specs cannot tell."""
        return 0

    def may_cast(self, name: str) -> bool:
        """False for a weight that keeps its full precision."""
        return True

    def set_dtype(self, dtype: mx.Dtype, predicate: Any = None) -> None:
        converted = [
            (name, weight.astype(dtype))
            for name, weight in flattened(self.parameters()).items()
            if mx.issubdtype(weight.dtype, mx.floating) and self.may_cast(name)
        ]
        self.update(tree_unflatten(converted))
        for layer in self.modules():
            if hasattr(layer, "dtype_name"):  # See `linear.dequantized_dtype`.
                layer.dtype_name = str(dtype).rpartition(".")[2]

    @property
    def head_module(self) -> nn.Module:
        """The module that holds every weight that `head` reads."""
        raise NotImplementedError


def compiled_for(network: Network, function: machine.Function) -> machine.Function:
    """A loop over tokens makes a graph that would take minutes to compile, for every shape."""
    return function if network.loops_over_tokens else machine.compiled(function)


@contextmanager
def intercepted(module: nn.Module, method: str, handler: Callable[..., Any]) -> Iterator[None]:
    """Sends one module's calls to `handler(original, *args)`. Python finds `__call__` by class."""
    own_class, original = type(module), getattr(module, method)

    def redirect(_: nn.Module, *args: Any, **options: Any) -> Any:
        return handler(original, *args, **options)

    module.__class__ = type(own_class.__name__, (own_class,), {method: redirect})
    try:
        yield
    finally:
        module.__class__ = own_class
