"""What fine-tuning a given model would make of the data, worked out by fine-tuning's own code."""

from array import array
from functools import cached_property
from itertools import groupby

from mlxgpt.data.batch import UNSCORED
from mlxgpt.data.example import Conversation, Example
from mlxgpt.data.tokenizing import encode_pieces
from mlxgpt.data.tuning_data import ExampleEncoder
from mlxgpt.tokenizer.base import Tokenizer


class TokenTally:
    """Takes one example at a time, and keeps only its length."""

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self._tokenizer = tokenizer
        self.max_length = max_length
        self.lengths = array("q")  # After any cut. A row that is left out has none.
        self.scored = 0

    @cached_property
    def _chat_tokenizer(self) -> Tokenizer:
        return self._tokenizer.with_chat_template()

    @cached_property
    def encoder(self) -> ExampleEncoder:
        return ExampleEncoder(self._chat_tokenizer, self.max_length)

    def add(self, example: Example) -> None:
        if isinstance(example, Conversation):
            for encoded in self.encoder.encode([example]):
                self.lengths.append(len(encoded) + 1)
                self.scored += int((encoded.targets != UNSCORED).sum())
            return
        # A text is never cut, so it is counted without being held. Its end marker is scored, and
        # so is its first token if a start marker comes before it.
        count = len(encode_pieces(self._tokenizer, [example])[0])
        if not example.continues:
            self.lengths.append(len(self._tokenizer.start_ids) + 1)
            self.scored += bool(self._tokenizer.start_ids)
        self.lengths[-1] += count
        self.scored += count

    def stretches(self, conversation: Conversation) -> list[tuple[str, bool]]:
        """The conversation as the model sees it, in stretches that are scored or not."""
        result = []
        encoder = ExampleEncoder(self._chat_tokenizer, self.max_length)  # Counts nothing twice.
        for encoded in encoder.encode([conversation]):
            ids = [*encoded.inputs, encoded.targets[-1]]
            marks = [False, *(encoded.targets != UNSCORED).tolist()]
            for scored, group in groupby(zip(ids, marks, strict=True), key=lambda pair: pair[1]):
                content = b"".join(self._tokenizer.token_bytes(int(token)) for token, _ in group)
                result.append((content.decode(errors="replace"), scored))
        return result
