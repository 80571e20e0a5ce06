"""Generation, beside mlx-lm where it is installed. Nothing is downloaded."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import mlx.core as mx

from mlxgpt.bench.decoders import Ours, Side, Theirs, has_peer, open_sides, reported, row
from mlxgpt.bench.dispatches import count_bytes, count_dispatches
from mlxgpt.bench.harness import UNLIKE_PRECISION, Measurement, rates
from mlxgpt.bench.models import write_random_model
from mlxgpt.bench.roofline import decoding_cost
from mlxgpt.bench.shapes import architecture_of
from mlxgpt.device.machine import backend
from mlxgpt.device.timing import alternate
from mlxgpt.jobs import scratch_defaults
from mlxgpt.model.quantize import stored_bits
from mlxgpt.settings.run import TrainSettings

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = tuple(range(300, 316))
PASSAGE = (
    "The lighthouse stood on a spit of shingle at the mouth of the river. Its keeper climbed the "
    "stairs each evening, trimmed the wick, wound the clockwork that turned the lens, and wrote "
    "the state of the weather in a green book. In forty years he missed a single night, when his "
    "daughter was born, and on that night his brother rowed across and lit the lamp for him."
)


def measure(quick: bool) -> Iterator[Measurement]:
    repeats = 2 if quick else 3
    tokens = (8 if quick else 24) if backend() == "cpu" else 128
    with tempfile.TemporaryDirectory() as scratch:
        for shape in ("SmolLM2-135M", "Qwen2.5-0.5B")[: 1 if quick else None]:
            for bits in (None, 4):
                folder = write_random_model(Path(scratch, f"{shape}-{bits}"), shape, bits)
                name = f"{shape} shape" + f", {bits}-bit" * bool(bits)
                yield from _decoding(name, open_sides(folder), tokens, repeats)
        random_model = Path(scratch, "SmolLM2-135M-None")
        yield _batching(Ours(random_model), tokens, repeats)
        real_model = cached_model(REAL_MODEL)
        yield _quoting(real_model, repeats) if real_model else _counting(Path(scratch), repeats)
        yield _small_preset(Path(scratch), repeats)
        if backend() != "cuda":  # There both sides would mostly time CUDA's own start.
            yield _start_to_exit(real_model or random_model, bool(real_model), repeats)


def _rates(
    sides: list[Side], prompt: Sequence[int], tokens: int, lookup: bool, repeats: int
) -> list[list[float]]:
    return reported(lambda side: side.rate(prompt, tokens, lookup), sides, repeats)


def _decoding(name: str, sides: list[Side], tokens: int, repeats: int) -> Iterator[Measurement]:
    assert isinstance(sides[0], Ours)
    network = sides[0].model.bundle.network
    cost = decoding_cost(network.architecture, stored_bits(network), len(PROMPT) + tokens // 2)
    figures = _rates(sides, PROMPT, tokens, False, repeats)
    yield row(f"Decode, {name}", "tokens/s", figures, "lookup off", cost)
    if backend() != "cpu":  # MLX has no fused operations there, so its graphs say nothing of a Mac.
        token = mx.array([[PROMPT[0]]])
        launches = [[count_dispatches(side.step_after(PROMPT)(token))] for side in sides]
        yield row(f"Dispatches per token, {name}", "dispatches", launches)
        moved = [[count_bytes(side.step_after(PROMPT), token)] for side in sides]
        yield row(f"Memory traffic per token, {name}", "bytes", moved)


def _batching(side: Ours, tokens: int, repeats: int) -> Measurement:
    prompts = [[*PROMPT, *range(400, 400 + extra)] for extra in range(8)]
    run = partial(side.model.generate_batch, max_tokens=tokens, temperature=0, lookup=False)
    seconds = alternate({"all": partial(run, prompts), "one": partial(run, prompts[:1])}, repeats)
    together, alone = rates(8 * tokens, seconds["all"]), rates(tokens, seconds["one"])
    return Measurement("8 prompts at once, SmolLM2-135M shape", "tokens/s", together, "one", alone)


def _quoting(folder: Path, repeats: int) -> Measurement:
    ours = Ours(folder)
    peers = [Theirs(folder)] if has_peer() else []
    request = [{"role": "user", "content": f"Repeat this text word for word:\n\n{PASSAGE}"}]
    figures = _rates([ours, *peers], ours.model.tokenizer.encode_chat(request), 80, True, repeats)
    return row(
        "Decode while quoting, SmolLM2-135M", "tokens/s", figures, "asked to repeat a passage"
    )


def _counting(scratch: Path, repeats: int) -> Measurement:
    """With no real model at hand: one of the same cost that is wired to say the next id up."""
    untied = architecture_of("SmolLM2-135M").model_copy(update={"tied": False})
    sides = open_sides(write_random_model(scratch / "counting", untied))
    for embedding, head in (side.ends() for side in sides):
        head.weight = mx.roll(embedding.weight, 1, axis=0)
        embedding.weight = embedding.weight * 1024  # It then outweighs all that the blocks add.
        mx.eval(head.weight, embedding.weight)
    passage = [token if token % 32 else 300 for token in range(1001, 1129)]
    figures = _rates(sides, [*passage, 1000], len(passage), True, repeats)
    note = "a model wired to recite the prompt, with one token in 32 changed"
    return row("Decode while quoting, SmolLM2-135M shape", "tokens/s", figures, note)


def _start_to_exit(folder: Path, real: bool, repeats: int) -> Measurement:
    flags = ["--model", str(folder), "--prompt", "Why is the sea salty?", "--max-tokens", "24"]
    commands = {"mlxgpt": ["--temperature", "0", "--no-lookup"], "mlx_lm": ["--temp", "0"]}

    def run(package: str) -> None:
        command = [sys.executable, "-m", package, "generate", *flags, *commands[package]]
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        subprocess.run(command, check=True, capture_output=True, env=offline)

    packages = list(commands)[: 1 + has_peer()]
    seconds = alternate({package: partial(run, package) for package in packages}, repeats)
    name = f"Start to exit, 24 tokens of SmolLM2-135M{'' if real else ' shape'}"
    return row(name, "s", list(seconds.values()), UNLIKE_PRECISION * (backend() == "cpu"))


def _small_preset(scratch: Path, repeats: int) -> Measurement:
    settings = scratch_defaults.with_size(TrainSettings(preset="small"), characters=0)
    shape = scratch_defaults.architecture_of(settings, vocab_size=260)
    model = (ours := Ours(write_random_model(scratch / "small", shape))).model
    endless = dict.fromkeys(model.tokenizer.stop_ids, -100)
    run = partial(model.complete, "a", raw=True, top_k=200, logit_bias=endless, lookup=False)
    figures = reported(lambda _: run(max_tokens=500).tokens_per_second, [ours], repeats)
    note = "as nanoGPT's sample.py: 500 tokens, so past the context, with top-k 200"
    return row("Sampling, small preset", "tokens/s", figures, note)


def cached_model(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    weights = try_to_load_from_cache(name, "model.safetensors")
    return Path(weights).parent if isinstance(weights, str) else None
