import os
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

from mlxgpt import machine

GB = 10**9
FAILED = "[METAL] Command buffer execution failed"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="a Mac has Accelerate")


@pytest.fixture
def mac(monkeypatch):
    """A 16 GB Mac, with the keys that MLX's metal/device_info.cpp gives. Records limits set."""
    info = {
        "device_name": "Apple M2",
        "max_recommended_working_set_size": 11 * GB,
        "memory_size": 16 * GB,
    }
    asked = {}
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda: info)
    monkeypatch.setattr(mx, "set_cache_limit", lambda size: asked.update(cache=size))
    monkeypatch.setattr(mx, "set_wired_limit", lambda size: asked.update(wired=size))
    return asked


def test_a_mac_is_described(mac):
    assert (machine.device_name(), machine.memory_limit()) == ("Apple M2 (Metal)", 11 * GB)
    assert machine.compute_dtype() == mx.bfloat16


@pytest.mark.parametrize(
    ("needed", "cache"), [(2 * GB, 2 * GB), (9 * GB, 2 * GB), (20 * GB, 2**28)]
)
def test_a_mac_caches_what_fits_and_never_wires_more_than_it_may(mac, needed, cache):
    machine.limit_memory(needed)
    assert mac == {"cache": cache, "wired": 11 * GB}


def test_a_mac_stays_awake_for_exactly_the_block(monkeypatch):
    started, popen = [], subprocess.Popen

    def stand_in(command, **options):
        started.append((command, popen(["sleep", "600"], **options)))
        return started[0][1]

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(subprocess, "Popen", stand_in)
    with pytest.raises(KeyboardInterrupt), machine.keep_awake():
        [(command, process)] = started
        assert command == ["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())]
        assert process.poll() is None
        raise KeyboardInterrupt
    assert process.poll() is not None


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("[metal::malloc] Resource limit (499000) exceeded.", "Out of memory"),
        ("[malloc] Unable to allocate 8 bytes.", "Out of memory"),
        (f"{FAILED}: Insufficient Memory (00000008).", "Out of memory"),
        (f"{FAILED}: Impacting Interactivity (0000000e).", "too long"),
        (f"{FAILED}: Caused GPU Timeout Error (00000002).", "too long"),
        (f"{FAILED}: Discarded (00000005).", "Discarded"),
    ],
)
def test_device_errors_are_explained(message, words):
    assert words in str(machine.explain_device_error(RuntimeError(message)))
    assert machine.explain_device_error(KeyError(message)) is None


def test_the_cpu_compiles_nothing():
    with mx.stream(mx.cpu):
        assert machine.compiled(abs) is abs


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 7, 33), (1, 64, 1), (3, 5, 9), (40, 65, 17)])
@pytest.mark.parametrize("turn_a", [False, True])
@pytest.mark.parametrize("turn_b", [False, True])
def test_cpu_products_match_numpy_in_every_layout(shape, turn_a, turn_b):
    rows, inner, columns = shape
    random = np.random.default_rng(0)

    def strided(height, width, turned):
        if turned:
            return strided(width, height, False).T
        return mx.array(random.normal(size=(height, width + 3)), mx.float32)[:, :width]

    a, b = strided(rows, inner, turn_a), strided(inner, columns, turn_b)
    c = strided(rows, columns, False)
    product = np.array(a) @ np.array(b)
    np.testing.assert_allclose(mx.matmul(a, b, stream=mx.cpu), product, atol=1e-4)
    added = mx.addmm(c, a, b, 2.0, 0.5, stream=mx.cpu)
    np.testing.assert_allclose(added, 2 * product + 0.5 * np.array(c), atol=1e-4)


def multiply_in_a_new_process(**environment):
    code = (
        "import mlxgpt, mlx.core as mx\n"
        "loaded = lambda: 'libscipy_openblas.so' in open('/proc/self/maps').read()\n"
        "product = mx.matmul(mx.ones((2, 3)), mx.ones((3, 2)), stream=mx.cpu)\n"
        "print(loaded(), product.tolist()[0][0], loaded())"
    )
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@linux_only
@pytest.mark.parametrize("cache", ["fresh", "file/unwritable"])
def test_mlx_reaches_openblas_at_its_first_product(tmp_path, cache):
    (tmp_path / "file").touch()
    done = multiply_in_a_new_process(MLXGPT_CACHE=str(tmp_path / cache))
    assert (done.stdout, done.stderr) == ("False 3.0 True\n", "")


@linux_only
def test_without_a_compiler_products_still_work(tmp_path):
    done = multiply_in_a_new_process(MLXGPT_CACHE=str(tmp_path), PATH=str(tmp_path))
    assert done.stdout == "False 3.0 False\n" and "C compiler" in done.stderr
