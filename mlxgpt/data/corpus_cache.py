"""Tokenized corpora on disk. One file each: the ids, a JSON description, and its length."""

import json
import os
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import numpy as np

from mlxgpt.files import PARTIAL_PREFIX

# Raise it when the layout changes, or when the same files would give other ids. It is part of
# every file's key, so that two versions of mlxgpt never open each other's files.
FORMAT = 1
SUFFIX = ".tokens"

_KEPT_BYTES = 8 * 10**9
_KEPT_SECONDS = 30 * 86_400
_ABANDONED_SECONDS = 3_600  # A file that is being written changes every few seconds.
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Description:
    dtype: str
    first: int  # The corpus is `count` ids, starting from this one.
    count: int
    documents: int
    conversations: int
    notices: list[str]  # What was skipped, to be said again whenever the corpus is used.
    format: int = FORMAT


@dataclass(frozen=True)
class Corpus:
    ids: np.memmap
    description: Description


def finish_file(file: IO[bytes], description: Description) -> None:
    encoded = json.dumps(asdict(description)).encode()
    file.write(encoded + len(encoded).to_bytes(_LENGTH_BYTES, "little"))


def open_cached(path: Path) -> Corpus | None:
    """None if the file is missing or damaged; it can always be made again."""
    try:
        with path.open("rb") as file:
            end = file.seek(-_LENGTH_BYTES, os.SEEK_END)
            length = int.from_bytes(file.read(), "little")
            file.seek(end - length)
            description = Description(**json.loads(file.read(length)))
            dtype = np.dtype(description.dtype)
            ids = np.memmap(file, dtype, "r", description.first * dtype.itemsize, description.count)
    except (OSError, ValueError, TypeError, OverflowError):
        return None
    with suppress(OSError):
        os.utime(path)  # Marks it as recently used.
    return Corpus(ids, description) if description.format == FORMAT else None


def prune(keep: Path) -> None:
    """Removes the least recently used files. A run that has one mapped is not disturbed."""
    files = []
    for path in keep.parent.glob(f"*{SUFFIX}"):
        with suppress(OSError):  # Another process may be pruning too.
            files.append((path.stat(), path))
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        age = time.time() - status.st_mtime
        if path.name.startswith(PARTIAL_PREFIX):
            stale = age > _ABANDONED_SECONDS
        else:
            total += status.st_size
            stale = path != keep and (total > _KEPT_BYTES or age > _KEPT_SECONDS)
        if stale:
            with suppress(OSError):
                path.unlink()
