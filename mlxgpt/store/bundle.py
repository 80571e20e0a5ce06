"""An opened model, and where it came from."""

import contextlib
import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlxgpt.errors import MlxgptError
from mlxgpt.files import cache_dir, read_json, write_json
from mlxgpt.store.checkpoints import keep_checkpoint

if TYPE_CHECKING:
    import mlx.core as mx

    from mlxgpt.model.network import Network
    from mlxgpt.tokenizer.base import Tokenizer

Unread = dict[str, list["mx.array"]]  # The stored tensors that each module's are made from.


@dataclass(frozen=True)
class Origin:
    source: str  # An absolute path or a hub name.
    files: tuple[Path, ...] = ()  # Those that decide what the model computes.
    revision: str | None = None  # The hub's commit.
    step: int | None = None  # The run's checkpoint.
    config: dict[str, Any] | None = None  # The published config.json: its own, or its base's.
    was_packed: bool = False  # Its weights lie on a grid of a few bits, even once unpacked.

    def pin(self, run: Path | None = None) -> dict[str, Any]:
        """What `open_pinned` needs to find this very model. A run then keeps its checkpoint."""
        if self.step is not None:
            with contextlib.suppress(OSError):  # A read-only run prunes nothing.
                keep_checkpoint(self.files[0])
        way = os.path.relpath(self.source, run.resolve()) if run and not self.revision else None
        return {
            "source": self.source,
            "source_from_run": way,
            "revision": self.revision,
            "step": self.step,
            "digest": self.digest(),
        }

    def digest(self) -> str:
        return hashlib.sha256("".join(map(_file_digest, self.files)).encode()).hexdigest()


@dataclass
class Bundle:
    network: "Network"
    tokenizer: "Tokenizer"
    name: str
    is_chat: bool  # Prompts go through the chat template unless asked otherwise.
    origin: Origin
    has_markers: bool = True  # False if trained on one text, which has no special token in it.
    unread: Unread = field(default_factory=dict)  # Empty once the weights are in memory.


def _file_digest(path: Path) -> str:
    """SHA-256 of the content. Gigabytes are hashed once, and again only if the file is touched."""
    path = path.resolve()
    if path.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", path.name):
        return path.name  # The hub's cache names large files by this very hash.
    status = path.stat()
    stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    key = hashlib.sha256(bytes(path)).hexdigest()[:32]
    with contextlib.suppress(OSError, MlxgptError, KeyError, TypeError):
        known = read_json(cache_dir("digests") / f"{key}.json")
        if known["stamp"] == stamp:
            return str(known["digest"])
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if status.st_size > 2**24:
        with contextlib.suppress(OSError, MlxgptError):
            write_json(cache_dir("digests") / f"{key}.json", {"stamp": stamp, "digest": digest})
    return digest
