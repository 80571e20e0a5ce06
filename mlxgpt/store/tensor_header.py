"""What a safetensors file says of itself, read without MLX."""

from pathlib import Path
from typing import NamedTuple

from mlxgpt import limits
from mlxgpt.files import parse_json


class Header(NamedTuple):
    metadata: dict[str, str]
    file_bytes: int  # The size of the file, if it is whole.


def read_header(path: Path) -> Header:
    """A damaged one raises ValueError, LookupError or TypeError."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        entries = parse_json(file.read(min(size, limits.MAX_TENSOR_HEADER_BYTES)), path)
    metadata = entries.pop("__metadata__", None) or {}
    end = max((tensor["data_offsets"][1] for tensor in entries.values()), default=0)
    return Header(metadata, 8 + size + end)
