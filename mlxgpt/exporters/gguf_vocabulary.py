"""A tokenizer as llama.cpp stores it: byte-level BPE, or sentencepiece with scores."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from mlxgpt.errors import InputError
from mlxgpt.files import read_json
from mlxgpt.tokenizer import Tokenizer
from mlxgpt.tokenizer.byte_level import WORD_PATTERN

Definition = dict[str, Any]  # tokenizer.json

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _cased_words(ending: str, digits: str) -> str:
    lead = r"[^\r\n\p{L}\p{N}]?"
    rest = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return f"{lead}{_UPPER}*{_LOWER}+{ending}|{lead}{_UPPER}+{_LOWER}*{ending}|{digits}|{rest}"


# A file cannot say how text is cut into words; it names one of the ways built into llama.cpp.
_SPLITTERS: dict[tuple[str, ...], str] = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (WORD_PATTERN,): "qwen2",
    (WORD_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),): "llama-bpe",
    (_cased_words("", r"\p{N}"),): "tekken",
    (_cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),): "gpt-4o",
}


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer, rows: int, is_chat: bool) -> None:
    """There must be one token for each of the embedding's `rows`."""
    definition = _definition(tokenizer)
    model = definition["model"]
    if model.get("type", "BPE") != "BPE":
        raise InputError(f"GGUF export needs a BPE tokenizer, and this one is {model['type']}.")
    tokens, kinds = _tokens(definition, rows)
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    if model.get("byte_fallback"):
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(_scores(tokens, merges))
        writer.add_add_space_prefix(tokenizer.adds_leading_space)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter(definition))
        # llama.cpp insists on a merge. Raw control codes never occur in byte-level text.
        writer.add_token_merges([" ".join(pair) for pair in merges] or ["\x01 \x01"])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_bos_token_id((tokenizer.start_ids or [tokenizer.end_id])[0])
    writer.add_add_bos_token(bool(tokenizer.start_ids))
    writer.add_eos_token_id(tokenizer.end_id)
    writer.add_add_eos_token(False)
    other_stops = sorted(tokenizer.stop_ids - {tokenizer.end_id})
    for add, stop in zip(
        (writer.add_eot_token_id, writer.add_eom_token_id), other_stops, strict=False
    ):
        add(stop)
    if is_chat and tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _definition(tokenizer: Tokenizer) -> Definition:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(Path(folder))
        return read_json(Path(folder) / "tokenizer.json")


def _tokens(definition: Definition, rows: int) -> tuple[list[str], list[int]]:
    model = definition["model"]
    entries = {n: (token, TokenType.NORMAL) for token, n in model["vocab"].items()}
    for added in definition.get("added_tokens") or []:
        text = added["content"]
        if added["special"]:
            entries[added["id"]] = text, TokenType.CONTROL
        else:  # llama.cpp matches these against the raw text.
            entries[added["id"]] = text.replace("\u2581", " "), TokenType.USER_DEFINED
    if model.get("byte_fallback"):
        for token, n in model["vocab"].items():
            if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                entries[n] = token, TokenType.BYTE
    listed = [entries.get(n, (f"[PAD{n}]", TokenType.UNUSED)) for n in range(rows)]
    return [token for token, _ in listed], [int(kind) for _, kind in listed]


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """It joins the neighbours whose result scores highest, so earlier merges must score more."""
    ranks: dict[str, int] = {}
    for pair in merges:
        ranks.setdefault("".join(pair), len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _splitter(definition: Definition) -> str:
    steps = tuple(_steps(definition.get("pre_tokenizer") or {}))
    if steps not in _SPLITTERS:
        raise InputError(
            "This tokenizer cuts text into words in a way that GGUF export does not know, so "
            "llama.cpp would give other ids. Use --format hf, and llama.cpp's own converter."
        )
    name = _SPLITTERS[steps]
    # The same pattern, without taking whole words from the vocabulary before merging.
    return "dbrx" if name == "llama-bpe" and not definition["model"].get("ignore_merges") else name


def _steps(step: Definition) -> Iterator[str]:
    kind = step.get("type", "")
    if kind == "Sequence":
        for inner in step["pretokenizers"]:
            yield from _steps(inner)
    elif kind == "Split":
        yield step["pattern"].get("Regex", "")
    elif step.get("add_prefix_space") or step.get("individual_digits") is False:
        yield f"unusual {kind}"
    elif step.get("use_regex", True):
        yield kind
