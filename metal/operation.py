"""What every fused operation provides, so that one piece of code runs, checks and times them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import mlx.core as mx

Arrays = tuple[mx.array, ...]
Inputs = Sequence[mx.array | None]

KERNEL_DTYPES = (mx.float32, mx.float16, mx.bfloat16)

_forward_only = ContextVar("forward_only", default=False)


@contextmanager
def forward_only(promised: bool = True) -> Iterator[None]:
    """Promises that no gradient will be taken, which spares each kernel a node in the graph."""
    token = _forward_only.set(promised)
    try:
        yield
    finally:
        _forward_only.reset(token)


@dataclass(frozen=True)
class Operation(ABC):
    """One variant of an operation. Its fields are all that its kernels are compiled for.

    The methods take the same arrays in the same order, None standing for an absent one.
    """

    dtype: mx.Dtype

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def reference(self, *inputs: Any) -> Arrays:
        """The definition, in plain ops."""

    def builtin(self, *inputs: Any) -> Arrays:
        """The fastest that MLX's own ops can do."""
        return self.reference(*inputs)

    def custom(self, *inputs: Any) -> Arrays:
        function = self.forward if _forward_only.get() else _differentiable(self)
        return function(*inputs)[: self.result_count]

    @abstractmethod
    def forward(self, *inputs: Any) -> Arrays:
        """The results by our kernel, then whatever else `backward` needs."""

    @abstractmethod
    def backward(self, inputs: Sequence[Any], cotangents: Arrays, outputs: Arrays) -> Inputs:
        """Gradients of the leading inputs. Those after them are integers, and have none."""

    @abstractmethod
    def sample(self, batch: int, length: int) -> Inputs:
        """Inputs for a check or a benchmark: about `length` tokens in each of `batch` rows."""

    @property
    def result_count(self) -> int:
        return 1

    def expected_to_win(self) -> bool:
        """Whether `auto` takes our kernel on a chip where it has not been timed."""
        return True


@cache
def _differentiable(operation: Operation) -> Callable[..., Arrays]:
    # One tuple in, since MLX would unwrap a lone argument.
    function = mx.custom_function(lambda inputs: operation.forward(*inputs))

    @function.vjp
    def _(inputs: Inputs, cotangents: Arrays, outputs: Arrays) -> Inputs:
        gradients = list(operation.backward(inputs, cotangents, outputs))
        # MLX wants a gradient for each array, integers too.
        integers = [x for x in inputs[len(gradients) :] if isinstance(x, mx.array)]
        return gradients + [mx.zeros_like(x) for x in integers]

    return lambda *inputs: cast(Arrays, function(inputs))


def noise(seed: int, shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """The same numbers in every dtype. A run in progress keeps its random state."""
    return (mx.random.randint(-64, 65, tuple(shape), key=mx.random.key(seed)) / 32).astype(dtype)


def require(condition: bool, operation: str, needs: str, **arrays: mx.array | None) -> None:
    if not condition:
        found = ", ".join(f"{key} {x.shape}" for key, x in arrays.items() if x is not None)
        raise ValueError(f"{operation} needs {needs}; got {found}")
