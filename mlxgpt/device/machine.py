"""The device that MLX computes on: its kind, its memory, and compiling for it."""

import os
import re
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import mlx.core as mx

Backend = Literal["metal", "cuda", "cpu"]
Function = TypeVar("Function", bound=Callable[..., Any])

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_CAFFEINATE = "/usr/bin/caffeinate"
_LIBRARIES_ADDRESS_SPACE = 2**30
_SMALLEST_CACHE = 256 * 2**20
_PAGE_ROUNDING = 32 * 2**20  # Metal counts small buffers in whole pages.


def backend() -> Backend:
    if mx.default_device().type == mx.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def device_name() -> str:
    """Such as `Apple M3 Max (Metal)`."""
    kind = {"metal": "Metal", "cuda": "CUDA", "cpu": "CPU"}[backend()]
    return f"{str(mx.device_info().get('device_name', 'Unknown')).strip()} ({kind})"


def memory_limit() -> int:
    """Bytes that arrays can take without starving the rest of the machine."""
    if backend() == "metal":
        return int(mx.device_info()["max_recommended_working_set_size"])
    if backend() == "cuda":
        return int(0.9 * int(mx.device_info()["total_memory"]))
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # Absent outside a container, and "max" when unlimited.
        total = min(total, int(_CONTAINER_LIMIT.read_text()))
    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    if cap != resource.RLIM_INFINITY:  # Past `ulimit -v`, MLX crashes rather than raises.
        total = min(total, max(cap - _LIBRARIES_ADDRESS_SPACE, 0))
    return int(0.8 * total)


def compute_dtype() -> mx.Dtype:
    """MLX's half-precision products on a CPU do not go through BLAS, and are far slower."""
    return mx.float32 if backend() == "cpu" else mx.bfloat16


def emulates_bfloat16() -> bool:
    """M1 and M2 do, so float16 is quicker there."""
    return backend() == "metal" and bool(re.match(r"Apple M[12]\b", device_name()))


def limit_memory(needed_bytes: int, wires_weights: bool = False) -> None:
    """Prepares for work that peaks at `needed_bytes`.

    By default MLX keeps freed buffers until they fill the machine, which makes a Mac swap.
    One step's worth is enough for the next step to allocate nothing.

    Wired memory is never paged out, which keeps decoding fast. Training wires none: MLX wires any
    new buffer that fits the limit, and freeing wired buffers under load can crash macOS
    (github.com/ml-explore/mlx/issues/3186).
    """
    limit = memory_limit()
    mx.set_cache_limit(max(_SMALLEST_CACHE, min(needed_bytes, limit - needed_bytes)))
    if wires_weights and backend() == "metal":
        mx.clear_cache()
        mx.set_wired_limit(min(limit, mx.get_active_memory() + _PAGE_ROUNDING))


@contextmanager
def keep_awake() -> Iterator[None]:
    """Stops a Mac from idle-sleeping. `-w` ends the hold even if this process is killed."""
    if sys.platform == "darwin":
        # In its own session, so that a Ctrl-C meant for the run leaves the Mac awake to save.
        command = [_CAFFEINATE, "-i", "-w", str(os.getpid())]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) as hold:
            try:
                yield
            finally:
                hold.terminate()
    else:
        yield


def compiled(function: Function, inputs: object = None, outputs: object = None) -> Function:
    """`mx.compile` on a GPU. On a CPU that would run the C++ compiler for every fused kernel."""
    if backend() == "cpu":
        return function
    return cast(Function, mx.compile(function, inputs=inputs, outputs=outputs))
