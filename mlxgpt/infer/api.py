"""A loaded model, as the Python API hands it out."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import mlx.core as mx

from mlxgpt.device.machine import limit_memory
from mlxgpt.errors import InputError
from mlxgpt.infer import prompts
from mlxgpt.infer.adapters import ModelAdapters
from mlxgpt.infer.asking import Asker, BulkPrompt, bulk_requests
from mlxgpt.infer.beams import BeamSearch, OnStep
from mlxgpt.infer.chat import Chat
from mlxgpt.infer.engine import Engine
from mlxgpt.infer.feeding import run_in_order
from mlxgpt.infer.inspection import Inspector, on_mlx_thread
from mlxgpt.infer.mlx_thread import MLX_THREAD, run_apart
from mlxgpt.infer.prefixes import MOST_KEPT
from mlxgpt.infer.prompts import Prompt
from mlxgpt.infer.request import Request
from mlxgpt.infer.results import (
    Beam,
    Completion,
    Evaluation,
    Floats,
    Predictions,
    RequestEvent,
    Token,
)
from mlxgpt.infer.runner import Runner
from mlxgpt.metal import KernelChoice, check_kernel_choice, using_kernels
from mlxgpt.notices import notice
from mlxgpt.settings.sampling import Sampling
from mlxgpt.store.bundle import AdapterChoice, Bundle
from mlxgpt.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    from mlxgpt.data.discovery import Paths
    from mlxgpt.infer.evaluation import Limit, OnAnswer
    from mlxgpt.infer.examinee import Examinee
    from mlxgpt.scores.loading import MetricChoices
    from mlxgpt.scores.report import Drift

_OPENING = {"checkpoint", "adapter", "bits", "dtype", "draft", "kernels", "kv_bits"}


def load(
    source: str | Path,
    *,
    draft: str | Path | None = None,
    kernels: KernelChoice | None = None,
    kv_bits: int | None = None,
    **options: Any,
) -> "Model":
    """Open a run, a model folder, a hub name or a TeachableLLM zip.

    The options are `checkpoint`, `adapter`, `bits` and `dtype`. `draft` names a smaller model with
    the same tokenizer, whose drafts speed up generation without changing it. `kernels` holds for
    this model alone. `kv_bits` stores generation's keys and values in 4 or 8 bits, and losses and
    likelihoods are then those of such a cache.
    """
    from mlxgpt.store.open import open_model
    from mlxgpt.store.precision import prefer_float16

    def open_both() -> Model:
        bundle = open_model(source, **options)
        drafter = open_model(draft, dtype=options.get("dtype")) if draft else None
        if not options.get("dtype"):
            prefer_float16(bundle.network, bundle.tokenizer.start_ids)
        limit_memory(2**30, wires_weights=True)  # A chunk of prompt takes about that much more.
        if names := ", ".join(bundle.generation.not_followed):
            notice(f"{bundle.name} asks for sampling settings that are not implemented: {names}.")
        model = Model(bundle, drafter, kernels, kv_bits)
        if kv_bits is not None:
            model._choose(True)  # Refuses now a model whose cache cannot be quantized.
        return model

    if kernels is not None:
        check_kernel_choice(kernels)
    return run_apart(open_both)


def predict(
    model: "Model | str | Path", data: "Paths", out: str | Path, **options: Any
) -> Predictions:
    """`Model.predict`, for a model that may not be open yet. It takes `load`'s options too."""
    from mlxgpt.infer.prediction_file import checked_paths

    if not isinstance(model, Model):
        checked_paths(data, out)
        model = load(model, **{name: options.pop(name) for name in options.keys() & _OPENING})
    return model.predict(data, out, **options)


class Model(Inspector):
    """A prompt is text, a list of messages or a list of ids.

    Any thread may call any method, and texts that are generated at the same time share batches.
    """

    def __init__(
        self,
        bundle: Bundle,
        draft: Bundle | None = None,
        kernels: KernelChoice | None = None,
        kv_bits: int | None = None,
    ) -> None:
        mx.eval(bundle.network.state)  # The MLX thread cannot finish this thread's lazy arrays.
        super().__init__(ModelAdapters(bundle), Engine(bundle, draft, kernels, kv_bits))
        self.name, self.architecture = bundle.name, bundle.network.architecture
        MLX_THREAD.start()

    @property
    def tokenizer(self) -> Tokenizer:
        """The attached adapter's, which may have its own chat template and end tokens."""
        return self.bundle.tokenizer

    @property
    def is_chat(self) -> bool:
        return self.bundle.is_chat

    @property
    def sampling(self) -> Sampling:
        """The options that hold where a call gives none: the model's own, and else ours."""
        return self.bundle.generation.with_options()

    def generate(self, prompt: Prompt = "", **options: Any) -> str:
        """The text that follows the prompt. The options are those of `request`."""
        return self.complete(prompt, **options).text

    def complete(self, prompt: Prompt = "", **options: Any) -> Completion:
        return self.complete_batch([prompt], **options)[0]

    def stream(self, prompt: Prompt = "", **options: Any) -> Iterator[str]:
        """Pieces that join to what `generate` gives."""
        with closing(self.events(prompt, **options)) as events:
            for event in events:
                if piece := event.text if isinstance(event, Token) else event.tail:
                    yield piece

    def events(self, prompt: Prompt = "", **options: Any) -> Generator[Token | Completion]:
        """Each Token as it comes, then the Completion."""
        # Closed outright: Python 3.12 keeps a closed generator's inner ones running.
        with closing(self._run([prompt], options, with_tokens=True)) as events:
            yield from events

    def generate_batch(self, prompts: Sequence[Prompt], **options: Any) -> list[str]:
        return [completion.text for completion in self.complete_batch(prompts, **options)]

    def complete_batch(self, prompts: Sequence[Prompt], **options: Any) -> list[Completion]:
        """Each is what `complete` would give, but they share their steps."""
        if isinstance(prompts, str):
            raise InputError("A batch is a list of prompts.")
        return cast(list[Completion], list(self._run(prompts, options, with_tokens=False)))

    def answers(self, prompts: Iterable[BulkPrompt], **options: Any) -> Generator[Completion]:
        """A completion for each of any number of prompts, in order, drawing them as it goes.

        Answers are the likeliest ones unless an option asks for sampling, and each prompt adds 1
        to the `seed`. A prompt that cannot be answered whole gets a completion with an `error`.
        """
        if isinstance(prompts, str):
            raise InputError("A batch is a list of prompts.")
        bundle, runner = self._choose(options.pop("adapter", True))
        requests = bulk_requests(bundle, prompts, options)
        return cast(Generator[Completion], run_in_order(self.engine, runner, requests, False))

    def predict(
        self,
        data: "Paths",
        out: str | Path,
        *,
        system: str | None = None,
        adapter: AdapterChoice = True,
        on_progress: Callable[[int, int], None] | None = None,
        **options: Any,
    ) -> Predictions:
        """Writes each row of `data` with its answer to `out`, or goes on with an unfinished `out`.

        The options are those of `answers`, and the fields of `DataSettings`. `on_progress` gets
        the rows that are done and the rows in all.
        """
        from mlxgpt.infer.predict import PredictJob
        from mlxgpt.infer.prediction_file import checked_paths

        bundle, runner = self._choose(adapter)
        job = PredictJob(bundle, runner.network, data, checked_paths(data, out), system, options)
        return job.run(partial(self.answers, adapter=adapter), on_progress)

    def chat(self, system: str | None = None, *, raw: bool = False, **options: Any) -> Chat:
        """A conversation. If `raw`, each message is only a text to continue, with no history."""

        def bundle_for(adapter: AdapterChoice) -> Bundle:
            return self.adapters.resolve(adapter)[1]

        if not raw:
            prompts.require_chat_template(bundle_for(options.get("adapter", True)))
        elif system:
            raise InputError("A system message needs the chat template, which raw turns off.")
        return Chat(bundle_for, self.events, system, options | {"raw": raw})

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
        adapter: AdapterChoice = True,
        on_step: OnStep | None = None,
    ) -> list[Beam]:
        """The likeliest continuations, best first. `one_word` ends each at white space.

        `on_step` gets the texts so far after each token, and ends the search by returning True.
        """
        if not 0 < max_tokens < self.architecture.context:
            raise InputError(f"max_tokens must be from 1 to {self.architecture.context - 1}.")
        bundle, runner = self._choose(adapter)
        room = self.architecture.context + 1 - max_tokens
        ids = prompts.fitted(bundle, prompts.encode(bundle, prompt, raw), room)
        cuts = Sampling.of(temperature=1, top_k=top_k, top_p=top_p)
        search = BeamSearch(bundle, beams, cuts, prompts.continues(bundle, prompt, raw), one_word)
        with using_kernels(self.engine.kernels):
            run = partial(search.run, self.engine, runner, ids, max_tokens, on_step)
            return MLX_THREAD.call_long(run)

    @on_mlx_thread
    def embed(
        self, texts: Sequence[str | Sequence[int]], *, adapter: AdapterChoice = True
    ) -> Floats:
        """A vector of length 1 for each text: the mean of its tokens' last hidden states."""
        from mlxgpt.infer.scoring import embed

        if isinstance(texts, str):
            raise InputError("Give a list of texts to embed.")
        bundle, runner = self._choose(adapter)
        rows = [prompts.fitted(bundle, prompts.encode(bundle, text, raw=True)) for text in texts]
        return embed(runner.network.with_kv_bits(None), rows)  # Rounding would save nothing.

    def evaluate(
        self,
        data: "Paths",
        *,
        metric: "MetricChoices" = None,
        against: "Model | str | Path | None" = None,
        limit: "Limit" = None,
        max_tokens: int | None = None,
        seed: int = 0,
        max_length: int | None = None,
        on_progress: Callable[[int], None] | None = None,
        on_answer: "OnAnswer | None" = None,
        **reading: Any,
    ) -> Evaluation:
        """The loss on files or folders, and for conversations the scores of generated answers.

        `against` is another model, or "base". `limit` is how many answers to generate.
        `on_progress` gets the tokens read so far, and `on_answer` the answers so far and in all.
        `reading` holds the fields of `DataSettings`. A run's own are the defaults, where they fit.
        """
        from mlxgpt.infer.evaluation import Exam

        exam = Exam(metric, limit, max_tokens, seed)
        judged, other = self._examinees(against)
        return exam.run(judged, other, data, reading, max_length, on_progress, on_answer)

    def drift(
        self,
        against: "Model | str | Path" = "base",
        *,
        limit: int | None = None,
        on_answer: "OnAnswer | None" = None,
    ) -> "Drift":
        """Both models' answers to mlxgpt's general questions, and how far they diverge."""
        from mlxgpt.infer.evaluation import measure_drift

        judged, other = self._examinees(against)
        return measure_drift(judged, other or judged, limit, on_answer)

    def _examinees(
        self, against: "Model | str | Path | None" = None
    ) -> "tuple[Examinee, Examinee | None]":
        from mlxgpt.infer.evaluation import open_other
        from mlxgpt.infer.examinee import Examinee

        adapter = self.adapters.active
        bundle, runner = self._choose(adapter)
        judged = Examinee(bundle, self.engine, runner)
        if isinstance(against, Model):
            return judged, against._examinees()[0]
        return judged, None if against is None else open_other(judged, adapter, against)

    def load_adapter(self, path: str | Path, name: str | None = None) -> str:
        """Add a LoRA run or an adapter folder to `adapters`, attach it, and return its name."""
        return self.adapters.load(path, name)

    def request(
        self,
        prompt: Prompt,
        on_event: Callable[[RequestEvent], None],
        *,
        adapter: AdapterChoice = True,
        **options: Any,
    ) -> Request:
        """Check and tokenize a request for the engine. It waits for no step.

        The options are the keywords of `Asker` and of `Constraint.of`, and Sampling's fields.
        `continues=False` marks ids that are an encoded conversation, whose answer starts afresh.
        """
        name, bundle = self.adapters.resolve(adapter)
        return replace(Asker(bundle, **options).request(prompt), on_event=on_event, adapter=name)

    @on_mlx_thread
    def _choose(self, adapter: AdapterChoice) -> tuple[Bundle, Runner]:
        """Both at one moment, so that they agree whatever other threads attach or merge."""
        name, bundle = self.adapters.resolve(adapter)
        return bundle, self.engine.runner(name)

    def _run(
        self, batch: Sequence[Prompt], options: dict[str, Any], with_tokens: bool
    ) -> Generator[Token | Completion]:
        bundle, runner = self._choose(options.pop("adapter", True))
        requests = list(map(Asker(bundle, **options).request, batch))
        for request in requests:
            request.in_bulk = len(requests) > MOST_KEPT
        return run_in_order(self.engine, runner, requests, with_tokens)
