"""Opening a saved tokenizer of any kind."""

from pathlib import Path

from mlxgpt.tokenizer.base import Tokenizer
from mlxgpt.tokenizer.folder import TokenizerFiles
from mlxgpt.tokenizer.subword import SubwordTokenizer


def load_tokenizer(folder: Path) -> Tokenizer:
    """From a model folder, or from one written by `Tokenizer.save`."""
    if (folder / "tokeniser.json").is_file():  # As the TeachableLLM library spells it.
        from mlxgpt.tokenizer.teachable import load_teachable_tokenizer

        return load_teachable_tokenizer(folder)
    return tokenizer_from(TokenizerFiles.read(folder))


def tokenizer_from(files: TokenizerFiles) -> Tokenizer:
    if files.kind == "char":
        from mlxgpt.tokenizer.char import CharTokenizer

        return CharTokenizer(files)
    return SubwordTokenizer(files)
