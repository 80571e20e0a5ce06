"""Bytes to text."""

import math
from pathlib import Path

from mlxgpt.errors import InputError
from mlxgpt.notices import notice

# Only one code page: with more, short or mostly English files are taken for the wrong one.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_GARBLED = 0.2  # charset-normalizer's own bar for a reading that is not text.


def decode_text(data: bytes, encoding: str | None = None, name: str = "the input") -> str:
    """The text in `data`, less any byte-order mark. `name` is for messages."""
    if encoding is not None:
        try:
            return data.decode(encoding).removeprefix("\ufeff")
        except UnicodeError as error:
            raise InputError(f"{name}: not {encoding} text ({error}); check --encoding") from None

    from charset_normalizer import from_bytes

    # No threshold, or UTF-8 that is rich in symbols would lose to a tidier-looking misreading.
    readings = from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    best = min(readings, key=lambda reading: reading.encoding != "utf_8", default=None)
    if best is None or (best.chaos > _GARBLED and not best.encoding.startswith("utf")):
        raise InputError(
            f"{name}: not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8, or name its "
            "encoding with --encoding (such as cp1251, cp932, gb18030 or mac_roman)"
        )
    if not best.encoding.startswith("utf"):
        notice(f"{name} is not UTF-8 and was read as {best.encoding}; --encoding names another")
    return str(best)


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """A whole file as text, with every kind of line end turned into a line feed."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    return unify_line_ends(decode_text(data, encoding, str(path)))


def unify_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
