"""Opens zip archives within limits. Members are streamed and never written to disk."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import IO

from mlxgpt.errors import InputError
from mlxgpt.limits import (
    MAX_DATA_EXPANSION_RATIO,
    MAX_DATA_ZIP_MEMBERS,
    MAX_UNCHECKED_EXPANSION_BYTES,
)

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError)


@dataclass(frozen=True)
class StoredFile:
    """A file on disk or in an archive."""

    name: str  # For messages.
    size: int
    open: Callable[[], IO[bytes]]


def require_modest_expansion(source: StoredFile, expanded: int) -> None:
    if expanded > max(MAX_UNCHECKED_EXPANSION_BYTES, MAX_DATA_EXPANSION_RATIO * source.size):
        raise InputError(
            f"{source.name}: expands to more than {MAX_DATA_EXPANSION_RATIO} times its size "
            f"({expanded:,} bytes), which is the limit"
        )


@contextmanager
def open_archive(source: StoredFile) -> Iterator[zipfile.ZipFile]:
    with source.open() as stream, damage_reported(source.name):
        try:
            archive = zipfile.ZipFile(stream)
        except ValueError as error:  # A seek to an offset before the start.
            raise zipfile.BadZipFile(error) from None
        with archive:
            _check(source, archive.infolist())
            yield archive


@contextmanager
def damage_reported(name: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InputError(f"{name}: damaged, cut off or not what its name says ({error})") from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}") from None


def _check(source: StoredFile, members: list[zipfile.ZipInfo]) -> None:
    if len(members) > MAX_DATA_ZIP_MEMBERS:
        raise InputError(
            f"{source.name}: holds more than {MAX_DATA_ZIP_MEMBERS:,} files, the limit"
        )
    # zipfile never returns more than a member's declared size, so the declared sum is a bound.
    require_modest_expansion(source, sum(member.file_size for member in members))
    for member in members:
        path = PureWindowsPath(member.filename)  # Knows both kinds of slash, and drives.
        if path.anchor or ".." in path.parts:
            raise InputError(f"{source.name}: the name {member.filename!r} leaves the archive")
        if member.header_offset < 0:
            raise zipfile.BadZipFile("a file starts before the archive does")
        if member.flag_bits & 1:
            raise InputError(f"{source.name}: protected by a password; unpack it first")
        # zipfile inflates the other methods without a bound on memory.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"{source.name}: uses a rare compression method; unpack it first")
