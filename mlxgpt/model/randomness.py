"""Dropout's random numbers, tied to a key so that a resumed or recomputed pass repeats them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import mlx.core as mx

from mlxgpt import metal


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
