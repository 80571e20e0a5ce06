"""Puts OpenBLAS under MLX on Linux, whose wheel multiplies matrices with the reference BLAS."""

import ctypes
import importlib.util
import os
import zlib
from contextlib import suppress
from pathlib import Path

from mlxgpt.files import atomic_path, cache_dir
from mlxgpt.notices import notice

_SOURCE = Path(__file__).with_name("blas.c")


def use_openblas() -> None:
    """Takes effect if MLX is imported afterwards: it binds to the first `cblas_sgemm` loaded."""
    package = importlib.util.find_spec("scipy_openblas32")
    if package is None or package.origin is None:
        return
    try:
        forwarder = _load_forwarder()
    except OSError as error:
        notice(f"Matrix products on the CPU will be slow, as a C compiler is needed: {error}")
        return
    library = Path(package.origin).parent / "lib" / "libscipy_openblas.so"
    forwarder.mlxgpt_set_blas(os.fsencode(library))


def _load_forwarder() -> ctypes.CDLL:
    name = f"forwarder-{os.uname().machine}-{zlib.crc32(_SOURCE.read_bytes()):08x}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(cache_dir("blas") / name), ctypes.RTLD_GLOBAL)
    with suppress(OSError):
        return _build(cache_dir("blas") / name)

    import tempfile

    with tempfile.TemporaryDirectory() as folder:  # The cache is read-only.
        return _build(Path(folder) / name)


def _build(path: Path) -> ctypes.CDLL:
    import subprocess

    with atomic_path(path) as output:
        command = ["cc", "-O2", "-shared", "-fPIC", "-pthread", f"{_SOURCE}", "-ldl", "-o"]
        result = subprocess.run([*command, output], capture_output=True, text=True)
        if result.returncode:
            raise OSError(result.stderr.strip())
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
