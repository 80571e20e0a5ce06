"""A tokenizer's files, in the layout that transformers and mlx-lm read."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxgpt import limits
from mlxgpt.errors import InputError
from mlxgpt.files import atomic_path, read_json, require_format, write_json
from mlxgpt.terminal import format_bytes
from mlxgpt.tokenizer.base import Tokenizer
from mlxgpt.tokenizer.byte_level import END_TOKEN, Merge, tokenizer_json

FORMAT = 1
TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token")


@dataclass(frozen=True)
class TokenizerFiles:
    definition: bytes  # tokenizer.json
    source: str  # Its name in messages.
    kind: str | None = None  # "char" or "bpe" if it was trained here.
    named_tokens: dict[str, str] = field(default_factory=dict)
    end_ids: list[int] = field(default_factory=list)
    chat_template: str | None = None

    @classmethod
    def trained(cls, kind: str, merges: Sequence[Merge]) -> "TokenizerFiles":
        definition = json.dumps(tokenizer_json(merges), ensure_ascii=False).encode()
        return cls(definition, "the new tokenizer", kind, {"eos_token": END_TOKEN})

    @classmethod
    def read(cls, folder: Path) -> "TokenizerFiles":
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise InputError(f"{folder} has no tokenizer.json")
        config = _optional_json(folder / "tokenizer_config.json")
        if "mlxgpt_format" in config:
            require_format(config["mlxgpt_format"], FORMAT, folder / "tokenizer_config.json")
        return cls(
            _read_bytes(path),
            str(path),
            config.get("mlxgpt_kind"),
            _named_tokens(_optional_json(folder / "special_tokens_map.json"))
            | _named_tokens(config),
            _end_ids(folder),
            _chat_template(folder, config),
        )

    def digest(self) -> str:
        return hashlib.sha256(self.definition).hexdigest()[:16]

    def write(self, folder: Path, tokenizer: Tokenizer) -> None:
        config = {
            # A model's own tokenizer class would rebuild parts of tokenizer.json to its liking.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            **tokenizer.named_tokens,
            "chat_template": tokenizer.chat_template,
            "mlxgpt_format": FORMAT,
            "mlxgpt_kind": self.kind,
        }
        with atomic_path(folder / "tokenizer.json") as partial:
            partial.write_bytes(self.definition)
        write_json(
            folder / "tokenizer_config.json",
            {key: value for key, value in config.items() if value is not None},
        )
        write_json(folder / "generation_config.json", {"eos_token_id": tokenizer.end_ids})


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _read_bytes(path: Path) -> bytes:
    if path.stat().st_size > limits.MAX_JSON_BYTES:
        raise InputError(f"{path} is over the limit of {format_bytes(limits.MAX_JSON_BYTES)}")
    return path.read_bytes()


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    entries = {name: config.get(name) for name in TOKEN_NAMES}
    spelt = {name: v.get("content") if isinstance(v, dict) else v for name, v in entries.items()}
    return {name: token for name, token in spelt.items() if isinstance(token, str)}


def _end_ids(folder: Path) -> list[int]:
    """Publishers list them in either file, as one id or several."""
    ids: list[int] = []
    for name in ("generation_config.json", "config.json"):
        value = _optional_json(folder / name).get("eos_token_id")
        ids += [i for i in (value if isinstance(value, list) else [value]) if type(i) is int]
    return ids


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        from mlxgpt.decoding import decode_text

        return decode_text(_read_bytes(path))
    template = config.get("chat_template")
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict))
        template = next((e.get("template") for e in named if e.get("name") == "default"), None)
    return template if isinstance(template, str) and template else None
