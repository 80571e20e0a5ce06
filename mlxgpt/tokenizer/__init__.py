"""Text to token ids and back."""

from mlxgpt.tokenizer.base import Message, StreamDecoder, Tokenizer
from mlxgpt.tokenizer.loading import load_tokenizer
from mlxgpt.tokenizer.training import train_tokenizer

__all__ = ["Message", "StreamDecoder", "Tokenizer", "load_tokenizer", "train_tokenizer"]
