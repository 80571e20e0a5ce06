"""Finds the adapters in a folder, without reading their weights."""

from dataclasses import dataclass
from pathlib import Path

from mlxgpt.errors import InputError
from mlxgpt.files import read_json
from mlxgpt.notices import notice
from mlxgpt.runs.folder import Run
from mlxgpt.store.adapter_formats import rank_and_alpha, style_of
from mlxgpt.store.adapters import is_lora_run
from mlxgpt.store.locate import ADAPTER_CONFIG, named_base


@dataclass(frozen=True)
class Listed:
    base: str
    path: Path
    format: str
    rank: int
    alpha: float


def list_adapters(folder: Path) -> list[Listed]:
    found = []
    for path in (folder, *sorted(folder.glob("[!.]*"))):
        try:
            found.append(_describe(path))
        except InputError as error:
            notice(str(error))
    return sorted(filter(None, found), key=lambda entry: entry.base)


def _describe(path: Path) -> Listed | None:
    if is_lora_run(path):
        record = Run(path).record
        base, settings = (record.base or {}).get("source"), record.settings
        return Listed(str(base), path, "run", settings.get("rank", 0), settings.get("alpha", 0))
    if not (path / ADAPTER_CONFIG).is_file():
        return None
    config = read_json(path / ADAPTER_CONFIG)
    return Listed(named_base(config) or "?", path, style_of(config), *rank_and_alpha(config, path))
