"""Adapter folders and LoRA runs: onto an opened model, and out of one."""

from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxgpt.errors import InputError
from mlxgpt.files import atomic_path, read_json, require_format, write_json
from mlxgpt.finetune_settings import FinetuneSettings
from mlxgpt.model.lora import Adapters
from mlxgpt.model.tuning import restore_adapter
from mlxgpt.notices import notice
from mlxgpt.runs.folder import Run, is_run
from mlxgpt.store.adapter_formats import WEIGHT_FILES, Style, decode, encode, style_of
from mlxgpt.store.bundle import Bundle
from mlxgpt.store.checkpoints import choose_checkpoint
from mlxgpt.store.locate import ADAPTER_CONFIG, named_base
from mlxgpt.store.tensor_header import read_header
from mlxgpt.store.weight_files import read_tensors
from mlxgpt.validation import parse_stored

# Our own facts go in the weight file's metadata, where the other libraries do not look.
ADAPTER_FORMAT = 1


def load_adapter(bundle: Bundle, path: str | Path, name: str | None = None) -> str:
    """Adds the adapter of a LoRA run, or an mlx-lm or PEFT folder, attaches it, and names it."""
    path = Path(path)
    name = name or _free_name(path.resolve().name, Adapters(bundle.network).names)
    is_chat = _load_run(bundle, Run.open(path), name) if is_run(path) else _load(bundle, path, name)
    if is_chat:
        bundle.tokenizer, bundle.is_chat = bundle.tokenizer.with_chat_template(), True
    return name


def save_adapter(bundle: Bundle, folder: Path, style: Style) -> None:
    """Writes the attached adapter as a new folder."""
    adapters = Adapters(bundle.network)
    if adapters.active is None:
        raise InputError(f"{bundle.name} has no LoRA adapter. Export the whole model instead.")
    pin = _base_pin(bundle)
    if is_run(pin["source"]):
        notice(
            f"This adapter's base is the run {pin['source']}. Export that too, to use it elsewhere."
        )
    config, tensors = encode(adapters.get(adapters.active), bundle.network, style, pin["source"])
    facts = {
        "format": "pt" if style == "peft" else "mlx",
        "mlxgpt_format": str(ADAPTER_FORMAT),
        "mlxgpt_base": pin["digest"],
        "mlxgpt_chat": str(bundle.is_chat),
    }
    with atomic_path(folder) as partial:
        write_json(partial / ADAPTER_CONFIG, config | {"revision": pin["revision"]})
        mx.save_safetensors(str(partial / WEIGHT_FILES[style]), tensors, facts)


def _load(bundle: Bundle, folder: Path, name: str) -> bool:
    if not (folder / ADAPTER_CONFIG).is_file():
        raise InputError(f"{folder} is not an adapter: it has no {ADAPTER_CONFIG} and no run.json.")
    config = read_json(folder / ADAPTER_CONFIG)
    file = folder / WEIGHT_FILES[style_of(config)]
    if not file.is_file():
        raise InputError(f"{folder} has no {file.name}. Pickled adapters (.bin) are never opened.")
    tensors = read_tensors(file)
    facts = read_header(file).metadata
    if "mlxgpt_format" in facts:
        require_format(facts["mlxgpt_format"], ADAPTER_FORMAT, file)
        _require_base(bundle, facts.get("mlxgpt_base"), folder)
    else:
        _mention_other_base(bundle, config, folder)
    adapter = decode(config, tensors, bundle.network, folder)
    mx.eval(adapter.factors)  # The file may change later.
    adapters = Adapters(bundle.network)
    adapters.add(name, adapter)
    adapters.attach(name)
    return facts.get("mlxgpt_chat") == "True"


def _load_run(bundle: Bundle, run: Run, name: str) -> bool:
    record = run.record
    if not is_lora_run(run.path):
        raise InputError(
            f"{run.path} is not a LoRA run, so it has no adapter. Open it as the model."
        )
    _require_base(bundle, (record.base or {}).get("digest"), run.path)
    settings = parse_stored(FinetuneSettings, record.settings, run.record_path)
    restore_adapter(bundle.network, settings, choose_checkpoint(run).tensors(), name)
    return bool(record.data.get("chat"))


def is_lora_run(path: Path | str) -> bool:
    return is_run(path) and Run(path).record.settings.get("method") == "lora"


def _base_pin(bundle: Bundle) -> dict[str, Any]:
    """The model that is left when the adapters are detached."""
    source = bundle.origin.source
    return (is_lora_run(source) and Run(source).record.base) or bundle.origin.pin()


def _require_base(bundle: Bundle, digest: object, path: Path) -> None:
    if digest != _base_pin(bundle)["digest"]:
        raise InputError(
            f"{path} was trained on other weights than those of {bundle.name}, and would give "
            f"wrong answers there. Open {path} as the model to get its own base."
        )


def _mention_other_base(bundle: Bundle, config: dict[str, Any], folder: Path) -> None:
    """Other libraries record only a name, and copies of one model go by many."""
    named = named_base(config)
    if named and Path(named).name != Path(_base_pin(bundle)["source"]).name:
        notice(
            f"{folder} was trained on {named:.200}. It suits {bundle.name} only if that is a copy."
        )


def _free_name(stem: str, taken: list[str]) -> str:
    names = (stem, *(f"{stem}-{number}" for number in range(2, len(taken) + 2)))
    return next(name for name in names if name not in taken)
