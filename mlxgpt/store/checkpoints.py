"""A run's checkpoints: one safetensors file each, whole or absent. Listing them needs no MLX.

`model.*` tensors are the trained weights that generation uses, `state.*` is what resuming needs
besides, and the header's metadata says how far the run had come.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlxgpt import limits
from mlxgpt.errors import InputError
from mlxgpt.files import atomic_path, parse_json, require_format
from mlxgpt.notices import notice
from mlxgpt.runs.folder import Run

if TYPE_CHECKING:
    import mlx.core as mx

CHECKPOINT_FORMAT = 1
RECENT_KEPT = 2  # The one before the latest stands in if that is found damaged.

Choice = str | int | None


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    best_step: int | None  # As judged when this one was saved.
    progress: dict[str, Any]

    def tensors(self, group: str = "model") -> dict[str, "mx.array"]:
        from mlxgpt.store.weight_files import read_tensors

        prefix, stored = f"{group}.", read_tensors(self.path)
        return {name[len(prefix) :]: x for name, x in stored.items() if name.startswith(prefix)}


def list_checkpoints(run: Run) -> list[Checkpoint]:
    """The whole ones, oldest first."""
    return [found for step, path in _files(run) if (found := _read_header(path, step))]


def choose_checkpoint(run: Run, choice: Choice = None) -> Checkpoint:
    """`choice` is "best" (the default), "latest" or a step."""
    whole = {checkpoint.step: checkpoint for checkpoint in list_checkpoints(run)}
    if choice not in (None, "best", "latest"):
        if str(choice).isdecimal() and int(str(choice)) in whole:
            return whole[int(str(choice))]
        steps = ", ".join(["best", "latest", *map(str, whole)])
        raise InputError(f"{run.path} has no checkpoint {choice}. It has: {steps}.")
    if not whole:
        cause = "only damaged checkpoints" if _files(run) else "no checkpoint yet"
        raise InputError(f"{run.path} has {cause}. `mlxgpt resume` trains it.")
    latest = whole[max(whole)]
    wanted = _files(run)[-1][0]
    chosen = latest
    if choice != "latest":
        bests = [one.best_step for one in reversed(whole.values()) if one.best_step is not None]
        chosen = next((whole[step] for step in bests if step in whole), latest)
        if wanted == latest.step and bests:
            wanted = bests[0]
    if wanted not in whole:
        notice(f"The checkpoint of step {wanted} is damaged; using that of step {chosen.step}.")
    return chosen


def write_checkpoint(
    run: Run,
    step: int,
    best_step: int | None,
    progress: dict[str, Any],
    model: dict[str, "mx.array"],
    state: dict[str, "mx.array"],
) -> None:
    """Saves, and only then removes the checkpoints that are no longer needed."""
    import mlx.core as mx

    tensors = {f"model.{name}": x for name, x in model.items()}
    tensors |= {f"state.{name}": x for name, x in state.items()}
    metadata = {
        "mlxgpt_format": str(CHECKPOINT_FORMAT),
        "best_step": json.dumps(best_step),
        "progress": json.dumps(progress),
    }
    mx.eval(tensors)
    with atomic_path(run.checkpoint_dir / f"step-{step:08}.safetensors") as partial:
        with partial.open("wb") as file:  # Given a path, MLX would not report the system's error.
            mx.save_safetensors(file, tensors, metadata)
        if _read_header(partial, step) is None:
            raise OSError(f"the checkpoint of step {step} could not be written whole")
    _prune(run, step, best_step)


def keep_checkpoint(path: Path) -> None:
    """Spares a checkpoint from pruning, for a run that was tuned on it."""
    path.with_name(f"{path.name}.keep").touch()


def _prune(run: Run, step: int, best_step: int | None) -> None:
    recent = [one for one in list_checkpoints(run) if one.step <= step][-RECENT_KEPT:]
    kept = {best_step, *(one.step for one in recent), *(one.best_step for one in recent)}
    for number, path in _files(run):
        if number not in kept and not path.with_name(f"{path.name}.keep").exists():
            path.unlink()


def _files(run: Run) -> list[tuple[int, Path]]:
    paths = run.checkpoint_dir.glob("step-*.safetensors")
    named = ((re.fullmatch(r"step-(\d+)", path.stem), path) for path in paths)
    return sorted((int(match[1]), path) for match, path in named if match)


def _read_header(path: Path, step: int) -> Checkpoint | None:
    """None if the file is cut short, is no checkpoint, or has just been pruned."""
    try:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = parse_json(file.read(min(size, limits.MAX_TENSOR_HEADER_BYTES)), path)
        metadata = header.pop("__metadata__")
        version = metadata["mlxgpt_format"]
        if path.stat().st_size != 8 + size + max(x["data_offsets"][1] for x in header.values()):
            return None
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None
    require_format(version, CHECKPOINT_FORMAT, path)
    try:
        best_step, progress = json.loads(metadata["best_step"]), json.loads(metadata["progress"])
        return Checkpoint(path, step, None if best_step is None else int(best_step), dict(progress))
    except (ValueError, LookupError, TypeError):
        return None
