"""What every fused operation provides, so that one piece of code runs, checks and times them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal, cast

import mlx.core as mx

Arrays = tuple[mx.array, ...]
Inputs = Sequence[mx.array | None]
Work = Literal["small", "large"]  # A decoding step, or a training batch. Each is timed apart.

KERNEL_DTYPES = (mx.float32, mx.float16, mx.bfloat16)

_forward_only = ContextVar("forward_only", default=False)


@contextmanager
def forward_only(promised: bool = True) -> Iterator[None]:
    """Promises that no gradient will be taken within the block. False leaves things as they are.

    Kernels then skip their `custom_function` wrapper, and attention may take MLX's fused routes
    that have no backward pass.
    """
    with taking_gradients(not (promised or is_forward_only())):
        yield


@contextmanager
def taking_gradients(possible: bool) -> Iterator[None]:
    """For checks and timings, which must not depend on what their caller has promised."""
    token = _forward_only.set(not possible)
    try:
        yield
    finally:
        _forward_only.reset(token)


def is_forward_only() -> bool:
    return _forward_only.get()


@dataclass(frozen=True)
class Operation(ABC):
    """One variant of an operation. Its fields are the constants that its kernels are compiled for.

    `reference`, `builtin` and `forward` take the same arrays in the same order, with None for an
    absent one. Each returns a tuple.
    """

    dtype: mx.Dtype

    check_length: ClassVar[int] = 37  # Tokens in each row of the check on first use.
    # Whether one timing by `doctor` may decide for all shapes. If not, see `trial`.
    follows_doctor: ClassVar[bool] = True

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

    def backward(self, inputs: Sequence[Any], cotangents: Arrays, outputs: Arrays) -> Inputs:
        """Gradients of the floating-point inputs, which come before the integer ones."""
        raise ValueError(f"{self.name} has no gradient")

    @abstractmethod
    def sample(self, batch: int, length: int) -> Inputs:
        """Inputs for a check or a benchmark: about `length` tokens in each of `batch` rows."""

    @property
    def result_count(self) -> int:
        return 1

    @property
    def has_gradient(self) -> bool:
        """Whether its backward pass is checked and timed too."""
        return True

    def decoded(self, results: Arrays) -> Arrays:
        """The numbers that results stand for, which is what a check compares."""
        return results

    def trial(self, *inputs: Any) -> "Case | None":
        """Where the winner depends on the chip: what `auto` times for inputs like these, once.

        Similar shapes should share one case, of a size that the slowest chip runs in 0.1 s.
        """
        return None

    def expected_to_win(self) -> bool:
        """Whether `auto` takes our kernel on a chip where it has not been timed."""
        return True


@dataclass(frozen=True)
class Case:
    """An operation, and a size at which `doctor` and the benchmark time it.

    Unless they say otherwise, cases use bfloat16 and the shapes of the `small` preset.
    """

    operation: Operation
    batch: int
    length: int = 256
    work: Work = "large"  # Large work is timed with its backward pass, and small work without.
    chained: bool = False  # Each call takes the previous call's result, as a model's layers do.
    detail: str = ""  # What sets it apart from the operation's other cases.

    @classmethod
    def training_and_decoding(cls, operation: Operation, batch: int) -> list["Case"]:
        return [cls(operation, batch), cls(operation, 1, 1, "small")]

    @property
    def with_backward(self) -> bool:
        return self.work == "large" and self.operation.has_gradient

    @property
    def label(self) -> str:
        size = "one token" if self.work == "small" else f"{self.batch} x {self.length} tokens"
        passes = "forward and backward" if self.with_backward else "forward"
        return ", ".join(filter(None, (size, self.detail, passes)))


@cache
def _differentiable(operation: Operation) -> Callable[..., Arrays]:
    # The inputs travel as one tuple, since MLX passes a lone argument to the VJP unwrapped.
    function = mx.custom_function(lambda inputs: operation.forward(*inputs))

    @function.vjp
    def _(inputs: Inputs, cotangents: Arrays, outputs: Arrays) -> Inputs:
        gradients = list(operation.backward(inputs, cotangents, outputs))
        # MLX wants a gradient for each array, integers too.
        integers = [x for x in inputs[len(gradients) :] if isinstance(x, mx.array)]
        return gradients + [mx.zeros_like(x) for x in integers]

    return lambda *inputs: cast(Arrays, function(inputs))


def is_float(x: mx.array | None) -> bool:
    return x is not None and mx.issubdtype(x.dtype, mx.floating)


def float_vjp(
    function: Callable[..., Arrays], inputs: Inputs, cotangents: Arrays
) -> tuple[list[mx.array], list[mx.array]]:
    """The results, and the gradients of those inputs that are floating-point arrays."""
    floats = {index: x for index, x in enumerate(inputs) if x is not None and is_float(x)}

    def of_floats(*primals: mx.array) -> Arrays:
        replaced = dict(zip(floats, primals, strict=True))
        return function(*(replaced.get(index, x) for index, x in enumerate(inputs)))

    return mx.vjp(of_floats, list(floats.values()), list(cotangents))


def noise(seed: int, shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """Random values that are exact in every dtype. The global random state is left alone."""
    return (mx.random.randint(-64, 65, tuple(shape), key=mx.random.key(seed)) / 32).astype(dtype)


def require(condition: bool, operation: str, needs: str, **arrays: mx.array | None) -> None:
    if not condition:
        found = ", ".join(f"{key} {x.shape}" for key, x in arrays.items() if x is not None)
        raise ValueError(f"{operation} needs {needs}; got {found}")
