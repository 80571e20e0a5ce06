"""Gradient checkpointing: making activations again in the backward pass, in place of keeping them.

`mx.checkpoint` leaves MLX free to do that early, and to put off the weights' gradients, so the
activations of many blocks can exist at once after all. It also keeps each result that it made.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from mlxgpt.model.network import drawing_from, flattened, present_key


def after(x: mx.array, *earlier: mx.array) -> mx.array:
    """`x`, held back until `earlier` is done. MLX would otherwise overlap the work on both."""
    held: mx.array = mx.depends(x, list(earlier)) if earlier else x
    return held


def recomputed(forward: Callable[..., Any], module: nn.Module | None = None) -> Callable[..., Any]:
    """`forward`, which runs a second time when its gradient is due.

    Only the module's weights and the call's arguments get gradients; what `forward` closes over
    does not.
    """

    def call(*args: Any, **options: Any) -> Any:
        weights = {} if module is None else module.trainable_parameters()
        inputs, key, results = (weights, args, options), present_key(), list[Any]()

        def run(arrays: list[mx.array]) -> list[mx.array]:
            weights, args, options = _holding(inputs, arrays)
            if module is not None:
                module.update(weights)
            results[:] = [forward(*args, **options)]
            return _arrays_in(results)

        def gradients(arrays: list[mx.array], dys: list[mx.array], _: Any) -> list[mx.array]:
            with drawing_from(key):  # For the same dropout masks.
                _, found = mx.vjp(lambda *again: run(list(again)), mx.depends(arrays, dys), dys)
            by_weights = found[: len(_arrays_in(weights))]
            return by_weights + [after(dx, *by_weights) for dx in found[len(by_weights) :]]

        once = mx.custom_function(run)
        once.vjp(gradients)
        outputs = cast(list[mx.array], once(_arrays_in(inputs)))
        return _holding(results.pop(), outputs)

    return call


def _arrays_in(tree: Any) -> list[mx.array]:
    return [leaf for leaf in flattened(tree).values() if isinstance(leaf, mx.array)]


def _holding(tree: Any, arrays: Sequence[mx.array]) -> Any:
    """`tree`, with these in place of its own arrays."""
    each = iter(arrays)
    return tree_map(lambda leaf: next(each) if isinstance(leaf, mx.array) else leaf, tree)
