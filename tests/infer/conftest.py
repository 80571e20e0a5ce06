import mlx.core as mx
import pytest

from mlxgpt.device import machine


@pytest.fixture(params=["cpu", "metal", "cuda"])
def any_backend(request, monkeypatch):
    """Takes each back end's branches (fixed shapes, padding, masks) on the device that is here."""
    for module in ("mlxgpt.infer.runner", "mlxgpt.metal.ops.cached_attention"):
        monkeypatch.setattr(f"{module}.backend", lambda: request.param)


@pytest.fixture
def exact():
    """For tests that compare two routes token for token, which TF32's rounding could part."""
    if machine.backend() == "cpu":
        yield
    else:
        device = mx.default_device()
        mx.set_default_device(mx.cpu)
        yield
        mx.set_default_device(device)
