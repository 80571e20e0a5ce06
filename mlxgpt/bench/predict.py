"""Many short rows, beside mlx-lm where it is installed, and what a constraint costs."""

import csv
import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from mlxgpt.bench.decoders import Ours, Theirs, has_peer
from mlxgpt.bench.generate import PASSAGE
from mlxgpt.bench.harness import Measurement, rates
from mlxgpt.bench.models import random_models
from mlxgpt.device.machine import backend, memory_limit
from mlxgpt.device.timing import alternate

SYSTEM = (
    "You sort the messages that people send to a small museum. Read each one, decide whether it "
    "is about tickets, opening hours, lost property, the shop or something else, and answer with "
    "that topic alone. Do not greet the writer, and do not explain your choice."
)
ANSWER_TOKENS = 8
_LIST = {"type": "array", "items": {"type": "string"}, "minItems": 1000}  # It never ends.
_STREAMS = 8
# Shapes, their bits, and the gigabytes that both sides need at once.
_CASES = [("SmolLM2-135M", None, 0), ("Qwen3-4B", 4, 12)]


def measure(quick: bool) -> Iterator[Measurement]:
    on_cpu, repeats = backend() == "cpu", 1 if quick else 2
    rows, tokens = ((32, 8) if quick else (128, 24)) if on_cpu else (1000, 128)
    with random_models() as model_of:
        for shape, bits, gigabytes in _CASES[: 1 if quick or on_cpu else None]:
            if gigabytes * 1e9 > memory_limit():
                continue
            folder, name = model_of(shape, bits), f"{shape} shape" + f", {bits}-bit" * bool(bits)
            ours, theirs = Ours(folder), Theirs(folder) if has_peer() else None
            with TemporaryDirectory() as scratch:
                yield from compare(name, ours, theirs, made_up_rows(rows), Path(scratch), repeats)
            for streams in (1, _STREAMS):
                yield constraint_cost(name, ours, made_up_rows(streams), tokens, 2 * repeats + 1)


def made_up_rows(rows: int) -> list[str]:
    dice, words = random.Random(0), PASSAGE.split()
    return [" ".join(dice.choices(words, k=dice.randint(5, 20))) for _ in range(rows)]


def compare(
    name: str, ours: Ours, theirs: Theirs | None, texts: list[str], scratch: Path, repeats: int
) -> Iterator[Measurement]:
    """A loop's rate does not grow with the rows, so it gets only the first few."""
    data, outputs = scratch / "rows.csv", (scratch / f"{n}.csv" for n in count())
    with data.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([text] for text in ["text", *texts])
    predict = partial(ours.model.predict, data, system=SYSTEM, max_tokens=ANSWER_TOKENS)
    calls: dict[str, Callable[[], object]] = {"ours": lambda: predict(next(outputs))}
    peers = {"loop": max(4, len(texts) // 25), "batch": len(texts)} if theirs else {}
    if theirs:
        calls["loop"] = partial(theirs.answer_each, SYSTEM, texts[: peers["loop"]], ANSWER_TOKENS)
        calls["batch"] = partial(theirs.answer_all, SYSTEM, texts, ANSWER_TOKENS)
    seconds = alternate(calls, repeats)
    title, own = f"Predict {len(texts):,} short rows, {name}", rates(len(texts), seconds["ours"])
    lengths = [len(ours.model.tokenizer.encode(text)) for text in (SYSTEM, *texts)]
    note = (
        f"tokens: {lengths[0]} in the system prompt, {statistics.mean(lengths[1:]):.0f} in a row "
        f"and {ANSWER_TOKENS} in an answer"
    )
    if not theirs:
        yield Measurement(title, "rows/s", own, note=note)
    for way, rows in peers.items():
        figures, more = rates(rows, seconds[way]), f"{note}; mlx-lm on {rows:,} rows"
        yield Measurement(f"{title}, beside a {way}", "rows/s", own, "mlx-lm", figures, more)


def constraint_cost(
    name: str, ours: Ours, prompts: list[str], tokens: int, repeats: int
) -> Measurement:
    """Inside a JSON string nearly every token is allowed, so each step needs a whole mask."""
    options = {"max_tokens": tokens, "temperature": 0, "lookup": False}
    found: dict[str, list[float]] = {"held": [], "free": []}

    def record(way: str) -> None:
        """Forced tokens are not counted, as they would hide the cost of the masks."""
        done = ours.model.complete_batch(
            prompts, schema=_LIST if way == "held" else None, **options
        )
        drawn = (1 - one.drafted_tokens / len(one.token_ids) for one in done)
        found[way].append(
            sum(one.tokens_per_second * share for one, share in zip(done, drawn, strict=True))
        )

    alternate({way: partial(record, way) for way in found}, repeats)
    held, free = (figures[1:] for figures in found.values())  # The first warmed up.
    streams = f"{len(prompts)} streams" if len(prompts) > 1 else "one stream"
    note = f"{statistics.median(free) / statistics.median(held) - 1:+.0%} time a token"
    title = f"Decode {streams} under a JSON schema, {name}"
    return Measurement(title, "tokens/s", held, "no schema", free, note)
