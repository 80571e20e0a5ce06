"""A loaded model, as the Python API hands it out."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from mlxgpt.errors import InputError
from mlxgpt.infer import prompts
from mlxgpt.infer.beams import BeamSearch, OnStep
from mlxgpt.infer.chat import Chat
from mlxgpt.infer.embeddings import embed
from mlxgpt.infer.engine import MOST_ROWS, Engine
from mlxgpt.infer.inspection import Inspector
from mlxgpt.infer.prompts import Prompt
from mlxgpt.infer.request import AdapterChoice, Request
from mlxgpt.infer.results import Beam, Completion, Evaluation, Floats, RequestEvent, Token
from mlxgpt.machine import limit_memory
from mlxgpt.model.lora import Adapters
from mlxgpt.sampling import Sampling
from mlxgpt.store.bundle import Bundle
from mlxgpt.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    from mlxgpt.data.discovery import Paths


def load(source: str | Path, *, draft: str | Path | None = None, **options: Any) -> "Model":
    """Open a run, a model folder, a hub name or a TeachableLLM zip.

    The options are `checkpoint`, `adapter`, `bits` and `dtype`. `draft` names a smaller model with
    the same tokenizer, whose guesses speed up generation without changing it.
    """
    from mlxgpt.store.open import open_model

    bundle = open_model(source, **options)
    drafter = open_model(draft, dtype=options.get("dtype")) if draft else None
    limit_memory(needed_bytes=2**30)  # Beyond the weights: what reading a chunk of prompt takes.
    return Model(bundle, drafter)


class Model(Inspector):
    """A prompt is text, a list of messages or a list of ids. Use a model from one thread."""

    def __init__(self, bundle: Bundle, draft: Bundle | None = None) -> None:
        super().__init__(bundle, Engine(bundle, draft))
        self.name, self.architecture = bundle.name, bundle.network.architecture
        self.adapters = Adapters(bundle.network)

    @property
    def tokenizer(self) -> Tokenizer:
        """An adapter that was tuned on conversations may bring a chat template."""
        return self.bundle.tokenizer

    @property
    def is_chat(self) -> bool:
        return self.bundle.is_chat

    def generate(self, prompt: Prompt = "", **options: Any) -> str:
        """The text that follows the prompt. The options are those of `request`."""
        return self.complete(prompt, **options).text

    def complete(self, prompt: Prompt = "", **options: Any) -> Completion:
        return cast(Completion, deque(self.events(prompt, **options), maxlen=1)[0])

    def stream(self, prompt: Prompt = "", **options: Any) -> Iterator[str]:
        """Pieces that join to what `generate` gives."""
        with closing(self.events(prompt, **options)) as events:
            for event in events:
                if piece := event.text if isinstance(event, Token) else event.tail:
                    yield piece

    def events(self, prompt: Prompt = "", **options: Any) -> Generator[Token | Completion]:
        """Each Token as it comes, then the Completion."""
        # Closed outright: Python 3.12 keeps a closed generator's inner ones running.
        with closing(self._run([prompt], options)) as events:
            yield from (event for _, event in events)

    def generate_batch(self, prompts: Sequence[Prompt], **options: Any) -> list[str]:
        return [completion.text for completion in self.complete_batch(prompts, **options)]

    def complete_batch(self, prompts: Sequence[Prompt], **options: Any) -> list[Completion]:
        """Each is what `complete` would give, but they share their steps."""
        if isinstance(prompts, str):
            raise InputError("A batch is a list of prompts.")
        events = self._run(prompts, options)
        ended = {index: event for index, event in events if isinstance(event, Completion)}
        return [ended[index] for index in range(len(prompts))]

    def chat(self, system: str | None = None, *, raw: bool = False, **options: Any) -> Chat:
        """A conversation. If `raw`, each message is only a text to continue, with no history."""
        if not raw:
            prompts.require_chat_template(self.bundle)
        elif system:
            raise InputError("A system message needs the chat template, which raw turns off.")
        return Chat(self.bundle, self.events, system, options | {"raw": raw})

    def beam_search(
        self,
        prompt: Prompt = "",
        *,
        beams: int = 4,
        max_tokens: int = 32,
        top_k: int = 0,
        top_p: float = 1.0,
        one_word: bool = False,
        raw: bool = False,
        on_step: OnStep | None = None,
    ) -> list[Beam]:
        """The likeliest continuations, best first. `one_word` ends each at white space.

        `on_step` gets the texts so far after each token, and ends the search by returning True.
        """
        if not 0 < max_tokens < self.architecture.context:
            raise InputError(f"max_tokens must be from 1 to {self.architecture.context - 1}.")
        room = self.architecture.context + 1 - max_tokens
        ids = prompts.fitted(self.bundle, prompts.encode(self.bundle, prompt, raw), room)
        continues = prompts.continues(self.bundle, prompt, raw)
        cuts = Sampling.of(temperature=1, top_k=top_k, top_p=top_p)
        search = BeamSearch(self.tokenizer, beams, cuts, continues, one_word)
        return search.run(self.engine, ids, max_tokens, on_step)

    def embed(
        self, texts: Sequence[str | Sequence[int]], *, adapter: AdapterChoice = True
    ) -> Floats:
        """A vector of length 1 for each text: the mean of its tokens' last hidden states."""
        return embed(self.bundle, self.engine.runner(adapter).network, texts)

    def evaluate(
        self,
        data: "Paths",
        *,
        max_length: int | None = None,
        on_progress: Callable[[int], None] | None = None,
        **reading: Any,
    ) -> Evaluation:
        """Loss and accuracy on files or folders. In conversations, only answers are scored."""
        from mlxgpt.data.examples import read_examples
        from mlxgpt.data_settings import DataSettings
        from mlxgpt.infer.evaluation import evaluate

        examples = read_examples(data, DataSettings(**reading))
        return evaluate(self.bundle, self._network(), examples, max_length, on_progress)

    def load_adapter(self, path: str | Path, name: str | None = None) -> str:
        """Add an mlx-lm or PEFT adapter to `adapters`, attach it, and return its name."""
        from mlxgpt.store.adapters import load_adapter

        return load_adapter(self.bundle, Path(path), name)

    def request(
        self,
        prompt: Prompt,
        on_event: Callable[[RequestEvent], None],
        *,
        raw: bool = False,
        adapter: AdapterChoice = True,
        top_logprobs: int | None = None,
        continues: bool = True,
        **sampling: Any,
    ) -> Request:
        """Check and tokenize a request for the engine. `sampling` holds Sampling's fields.

        `continues=False` marks ids that are an encoded conversation, whose answer starts afresh.
        """
        ids = prompts.fitted(self.bundle, prompts.encode(self.bundle, prompt, raw))
        continues = continues and prompts.continues(self.bundle, prompt, raw)
        options = Sampling.of(**sampling)
        if not self.bundle.has_markers:  # It could only say a special token by accident.
            unseen = dict.fromkeys(self.tokenizer.special_ids.values(), -100.0)
            options = options.model_copy(update={"logit_bias": unseen | options.logit_bias})
        return Request(ids, options, on_event, continues, adapter, top_logprobs)

    def _run(
        self, batch: Sequence[Prompt], options: dict[str, Any]
    ) -> Generator[tuple[int, Token | Completion]]:
        inbox: deque[tuple[int, RequestEvent]] = deque()

        def listener(index: int) -> Callable[[RequestEvent], None]:
            return lambda event: inbox.append((index, event))

        requests = [self.request(one, listener(at), **options) for at, one in enumerate(batch)]
        try:
            unsent, unfinished = deque(requests), len(requests)
            while unfinished:
                while unsent and unfinished - len(unsent) < 2 * MOST_ROWS:
                    self.engine.submit(unsent.popleft())
                while not inbox:
                    self.engine.step()
                index, event = inbox.popleft()
                if isinstance(event, Exception):
                    raise event
                unfinished -= isinstance(event, Completion)
                yield index, event
        finally:
            for request in requests:
                request.cancel()
