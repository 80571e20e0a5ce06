"""Models from the Hugging Face hub, kept in its client's cache.

A model that was fetched once opens with no network and without importing the client.
"""

import contextlib
import hashlib
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlxgpt.errors import InputError, MlxgptError
from mlxgpt.files import cache_dir, read_json, write_json
from mlxgpt.notices import notice

_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(@[\w][\w./-]*)?", re.ASCII)
_FILE_SUFFIXES = (".zip", ".json", ".safetensors", ".gguf", ".txt", ".csv", ".jsonl")
_DESCRIPTIONS = [
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokeniser.json",  # These two are TeachableLLM's.
    "meta.json",
]
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json", "adapter*.safetensors"]


def could_be_hub_name(source: str) -> bool:
    """`owner/model`, with an optional `@revision`."""
    return (
        bool(_NAME.fullmatch(source)) and ".." not in source and not source.endswith(_FILE_SUFFIXES)
    )


def fetch_description(source: str) -> Path:
    """The model's folder in the cache, with at least its config and tokenizer."""
    return _remembered(source) or _download(source, _DESCRIPTIONS, progress=False)


def fetch_model(source: str, check: Callable[[Path], None]) -> Path:
    """`check` sees the config first, so that a model we cannot use costs no large download."""
    if folder := _remembered(source):
        return folder
    folder = fetch_description(source)
    check(folder)
    if not any(folder.glob("*.safetensors")):
        notice(f"Downloading {source} from the Hugging Face hub.")
    folder = _download(source, _DESCRIPTIONS + _WEIGHTS, progress=sys.stderr.isatty())
    _remember(source, folder)
    _remember(f"{source.partition('@')[0]}@{folder.name}", folder)
    return folder


def _receipt(source: str) -> Path:
    return cache_dir("hub") / f"{hashlib.sha256(source.encode()).hexdigest()[:32]}.json"


def _remember(source: str, folder: Path) -> None:
    """The cache alone cannot tell a finished download from one that lacks its chat template."""
    files = sorted(path.name for path in folder.iterdir())
    with contextlib.suppress(OSError, MlxgptError):  # Without a receipt it is only slower.
        write_json(_receipt(source), {"folder": str(folder), "files": files})


def _remembered(source: str) -> Path | None:
    try:
        receipt = read_json(_receipt(source))
        folder = Path(receipt["folder"])
        # Another tool may have moved the branch on, or cleared the cache.
        branch = folder.parent.parent / "refs" / (source.partition("@")[2] or "main")
        current = not branch.exists() or branch.read_text().strip() == folder.name
        whole = all((folder / name).exists() for name in receipt["files"])
    except (OSError, MlxgptError, KeyError, TypeError):
        return None
    return folder if current and whole else None


def _download(source: str, patterns: list[str], progress: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            hidden = not progress or options.get("unit") != "B" or options.get("disable")
            super().__init__(*args, **options | {"disable": bool(hidden), "leave": False})

    # Its default lock spawns a process on macOS, which fails inside the terminal app.
    tqdm.set_lock(threading.RLock())
    name, _, revision = source.partition("@")
    try:
        folder = snapshot_download(
            name, revision=revision or None, allow_patterns=patterns, tqdm_class=Bar
        )
    except Exception as error:  # Its transports (httpx, Xet) each raise their own kinds.
        raise _explain(error, source) from error
    return Path(folder)


def _explain(error: Exception, source: str) -> MlxgptError:
    from huggingface_hub import constants, errors

    name, _, revision = source.partition("@")
    neither = f"There is no file or folder named {source}, and"
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{name} is gated. Accept its terms at {constants.ENDPOINT}/{name}, then run "
            "`hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{name} has no revision {revision or 'main'} on the Hugging Face hub.")
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return InputError(
            f"{neither} the Hugging Face hub offers no model of that name. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.LocalEntryNotFoundError):
        why = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the hub cannot be reached"
        return InputError(f"{neither} no whole model of that name has been downloaded: {why}.")
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return MlxgptError(
        f"The download of {source} broke off ({reason}). Run the command again; "
        "the files that arrived whole are kept."
    )
