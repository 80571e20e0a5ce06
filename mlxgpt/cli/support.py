"""One sentence for machines that MLX cannot run on, in place of an import error."""

import importlib.util
import platform
import sys

from mlxgpt.errors import MlxgptError

OLDEST_MACOS = 14


def require_supported_machine() -> None:
    reason = _mac_obstacle() if sys.platform == "darwin" else None
    if reason is None and importlib.util.find_spec("mlx") is None:
        reason = (
            "MLX is not installed: mlxgpt needs an Apple Silicon Mac or Linux, "
            "and `pip install mlx` there (`pip install 'mlx[cpu]'` on Linux)."
        )
    if reason:
        raise MlxgptError(reason)


def _mac_obstacle() -> str | None:
    if platform.machine() != "arm64":
        # Rosetta changes the machine's name, but not the kernel's own version string.
        if "ARM64" in platform.version().upper():
            return (
                "This Python is an Intel build running under Rosetta, where MLX cannot run: "
                "install mlxgpt with an arm64 Python."
            )
        return "This is an Intel Mac, and MLX needs Apple Silicon (M1 or later)."
    release = platform.mac_ver()[0]
    major = release.partition(".")[0]
    # A Python built for an old SDK is told 10.16, whatever the real version.
    if major.isdigit() and 10 < int(major) < OLDEST_MACOS:
        return f"MLX needs macOS {OLDEST_MACOS} or later, and this Mac runs {release}."
    return None
