"""Reading and decoding at the sizes that people use, in each family, beside mlx-lm."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from mlxgpt.bench.decoders import Side, open_sides, reported, row
from mlxgpt.bench.harness import Measurement
from mlxgpt.bench.models import random_models
from mlxgpt.bench.roofline import decoding_cost, reading_cost
from mlxgpt.bench.shapes import architecture_of
from mlxgpt.device import machine

_TOKENS = 128
_SHORT = 32
_STREAMS = 8


@dataclass(frozen=True)
class Case:
    shape: str
    bits: int | None
    gigabytes: float  # For both sides at once. The case is left out on a smaller machine.
    prompt_tokens: int = _SHORT
    kv_bits: int | None = None  # For our side alone.


CASES = [
    Case("Qwen3.5-0.8B", None, 5),
    Case("LFM2.5-1.2B", None, 7),
    Case("Gemma 4 E2B", 4, 8),
    Case("Qwen3-4B", 4, 7),
    Case("Qwen3-4B", 4, 12, prompt_tokens=8000),
    Case("Qwen3-4B", 4, 30, prompt_tokens=32_000),
    Case("Qwen3.5-9B", 4, 14),
    Case("Qwen3-30B-A3B, 12 of 48 blocks", 4, 12),
    Case("Qwen3.5-35B-A3B, 8 of 40 blocks", 4, 12),
    Case("gpt-oss-20B, 8 of 24 blocks", 4, 12),
    Case("Qwen3-4B", 4, 26, prompt_tokens=32_000, kv_bits=8),
]


def measure(quick: bool) -> Iterator[Measurement]:
    """On a CPU these would take hours; the `generate` area has small models."""
    cases = [] if machine.backend() == "cpu" else CASES[: 1 if quick else None]
    with random_models() as model_of:
        for case in cases:
            if case.gigabytes * 1e9 <= machine.memory_limit():
                sides = open_sides(model_of(case.shape, case.bits), case.kv_bits)
                yield from compare(case, sides, repeats=3)


def compare(case: Case, sides: Sequence[Side], repeats: int) -> Iterator[Measurement]:
    arch, length, seeds = architecture_of(case.shape), case.prompt_tokens, count()

    def new_prompt() -> list[int]:  # So that no cache has seen it.
        return list(np.random.default_rng(next(seeds)).integers(300, 30_000, length).tolist())

    def one_stream(side: Side) -> tuple[float, float]:
        prompt, start = new_prompt(), time.perf_counter()
        rate = side.rate(prompt, _TOKENS, lookup=False)
        return rate, length / (time.perf_counter() - start - (_TOKENS - 1) / rate)

    def all_streams(side: Side) -> float:
        prompts, start = [new_prompt() for _ in range(_STREAMS)], time.perf_counter()
        return side.decode_together(prompts, _TOKENS) / (time.perf_counter() - start)

    name = case.shape + f", {case.bits}-bit" * bool(case.bits)
    name += f", our cache in {case.kv_bits} bits" * bool(case.kv_bits)
    decoding, reading = np.array(reported(one_stream, sides, repeats)).transpose(2, 0, 1).tolist()
    cost = decoding_cost(arch, case.bits, length + _TOKENS // 2, kv_bits=case.kv_bits)
    yield row(f"Decode after {length:,} tokens, {name}", "tokens/s", decoding, cost=cost)
    if length > _SHORT:
        cost = reading_cost(arch, case.bits, length)
        yield row(f"Read {length:,} tokens to the first, {name}", "tokens/s", reading, cost=cost)
    else:
        cost = decoding_cost(arch, case.bits, length + _TOKENS // 2, _STREAMS)
        together = reported(all_streams, sides, repeats)
        yield row(f"Decode {_STREAMS} streams, {name}", "tokens/s", together, cost=cost)
