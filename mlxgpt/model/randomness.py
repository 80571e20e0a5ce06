"""Dropout's random numbers, tied to a key so that a resumed or recomputed pass repeats them."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlxgpt import metal


@contextmanager
def drawing_from(key: mx.array) -> Iterator[None]:
    """Keyless `mx.random` calls in this block follow from `key`; the caller's state returns."""
    before = mx.array(mx.random.state[0])
    # The state refuses item assignment, but its one array can be overwritten.
    mx.random.state[0][...] = key
    try:
        yield
    finally:
        mx.random.state[0][...] = before


def drop(x: mx.array, rate: float, shape: tuple[int, ...] | None = None) -> mx.array:
    """Zero a share `rate` of the entries (or of the slices that `shape` broadcasts over)."""
    if not rate:
        return x
    return (
        metal.dropout(x, rate)
        if shape is None
        else x * metal.dropout(mx.ones(shape, x.dtype), rate)
    )
