import mlx.core as mx
import pytest


@pytest.fixture(autouse=True)
def exact_float32():
    """A GPU may multiply float32 as TF32, which is too coarse to compare with the library."""
    with mx.stream(mx.cpu):
        yield
