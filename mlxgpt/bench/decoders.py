"""One model folder, opened by mlxgpt and by mlx-lm, behind the same few calls."""

import importlib.util
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import mlx.core as mx

from mlxgpt.bench.harness import Measurement
from mlxgpt.bench.roofline import Cost
from mlxgpt.device import machine
from mlxgpt.device.timing import alternate
from mlxgpt.infer.api import load
from mlxgpt.infer.engine import Variants
from mlxgpt.infer.runner import CachedRunner
from mlxgpt.infer.sampler import choose
from mlxgpt.settings.sampling import Sampling

Step = Callable[[mx.array], mx.array]  # From one token to the next, lazily.
Figure = TypeVar("Figure")


class Ours:
    def __init__(self, folder: Path, kv_bits: int | None = None) -> None:
        self.model = load(folder, kv_bits=kv_bits)

    def rate(self, prompt: Sequence[int], tokens: int, lookup: bool) -> float:
        """Greedy tokens per second once the prompt is read, text included."""
        done = self.model.complete(prompt, max_tokens=tokens, temperature=0, lookup=lookup)
        return done.tokens_per_second

    def decode_together(self, prompts: list[list[int]], tokens: int) -> int:
        """Greedily, in one batch. Gives how many tokens were written."""
        done = self.model.complete_batch(prompts, max_tokens=tokens, temperature=0, lookup=False)
        return sum(len(one.token_ids) for one in done)

    def step_after(self, prompt: Sequence[int]) -> Step:
        # Not the MLX thread's own.
        runner = cast(CachedRunner, Variants(self.model.bundle.network).runner())
        cache = runner.new_cache()
        runner.read(cache, prompt)
        greedy = [Sampling(temperature=0)]
        return lambda ids: choose(runner.lazy_step(cache, ids)[0], greedy, [[0.0]])

    def ends(self) -> tuple[Any, Any]:
        """The embedding and the untied head."""
        return self.model.bundle.network.embedding, self.model.bundle.network.output


class Theirs:
    def __init__(self, folder: Path) -> None:
        import mlx_lm

        self.network, self._tokenizer, *_ = mlx_lm.load(str(folder))
        if machine.backend() == "cpu":  # As ours is. In half precision it would miss the BLAS.
            self.network.set_dtype(machine.compute_dtype())
            mx.eval(self.network.parameters())

    def rate(self, prompt: Sequence[int], tokens: int, lookup: bool) -> float:
        """mlx-lm has no prompt lookup."""
        import mlx_lm

        steps = mlx_lm.stream_generate(self.network, self._tokenizer, list(prompt), tokens)
        return float(deque(steps, maxlen=1)[0].generation_tps)

    def decode_together(self, prompts: list[list[int]], tokens: int) -> int:
        import mlx_lm

        done = mlx_lm.batch_generate(self.network, self._tokenizer, prompts, max_tokens=tokens)
        return int(done.stats.generation_tokens)

    def answer_each(self, system: str, texts: Sequence[str], tokens: int) -> list[str]:
        import mlx_lm

        asked = (self._ids(system, text) for text in texts)
        return [
            mlx_lm.generate(self.network, self._tokenizer, ids, max_tokens=tokens) for ids in asked
        ]

    def answer_all(self, system: str, texts: Sequence[str], tokens: int) -> list[str]:
        import mlx_lm

        asked = [self._ids(system, text) for text in texts]
        return mlx_lm.batch_generate(self.network, self._tokenizer, asked, max_tokens=tokens).texts

    def _ids(self, system: str, text: str) -> list[int]:
        turns = [{"role": "system", "content": system}, {"role": "user", "content": text}]
        return list(self._tokenizer.apply_chat_template(turns, add_generation_prompt=True))

    def step_after(self, prompt: Sequence[int]) -> Step:
        from mlx_lm.models.cache import make_prompt_cache

        cache = make_prompt_cache(self.network)
        self.network(mx.array([list(prompt)]), cache=cache)
        mx.eval([layer.state for layer in cache])

        def step(ids: mx.array) -> mx.array:
            logits = self.network(ids, cache=cache)[:, -1]
            return mx.argmax(logits - mx.logsumexp(logits, keepdims=True), axis=-1)

        return step

    def ends(self) -> tuple[Any, Any]:
        return self.network.model.embed_tokens, self.network.lm_head


Side = Ours | Theirs


def has_peer() -> bool:
    return importlib.util.find_spec("mlx_lm") is not None


def open_sides(folder: Path, kv_bits: int | None = None) -> list[Side]:
    ours = Ours(folder, kv_bits)
    return [ours, Theirs(folder)] if has_peer() else [ours]


def reported(
    call: Callable[[Side], Figure], sides: Sequence[Side], repeats: int
) -> list[list[Figure]]:
    """What `call` returns for each side, taking turns, without the warm-up."""
    found: list[list[Figure]] = [[] for _ in sides]

    def record(index: int) -> None:
        found[index].append(call(sides[index]))

    alternate({str(index): partial(record, index) for index in range(len(sides))}, repeats)
    return [figures[1:] for figures in found]


def row(
    name: str,
    unit: str,
    figures: Sequence[Sequence[float]],
    note: str = "",
    cost: Cost | None = None,
) -> Measurement:
    """`figures` are ours, and then mlx-lm's if it is installed."""
    peer, theirs = ("mlx-lm", figures[1]) if len(figures) > 1 else (None, ())
    return Measurement(name, unit, figures[0], peer, theirs, note, cost)
