"""How to install an extra, however mlxgpt itself was installed."""

import shlex
import sys
from importlib.util import find_spec

# As in pyproject.toml. Asking for `mlxgpt[NAME]` would send an installer to the index for mlxgpt,
# which comes from a clone, and `.[NAME]` works only in that clone.
EXTRAS = {
    "parquet": "pyarrow>=18",
    "mlx-lm": "mlx-lm>=0.32.2,<0.33",
    "lm-eval": "lm-eval>=0.4.13,<0.5",
    "tensorboard": "tensorboard>=2.20",
    "wandb": "wandb>=0.32",
}


def install_advice(extra: str) -> str:
    """Names this Python, since that of `uv tool` or `scripts/run` is not the one on the path."""
    if find_spec("pip"):
        command = [sys.executable, "-m", "pip", "install"]
    else:  # uv makes environments without it.
        command = ["uv", "pip", "install", "--python", sys.executable]
    return f"Install it with `{shlex.join([*command, EXTRAS[extra]])}`."
