"""The server beside mlx-lm's, if that is installed: short chats, and agents with long histories.

`python -m mlxgpt.bench.serve mlxgpt|mlx_lm` runs the agents against one of the two alone.
"""

import argparse
import http.client
import importlib.util
import json
import os
import random
import socket
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from mlxgpt.bench.harness import UNLIKE_PRECISION, Measurement
from mlxgpt.bench.models import write_random_model
from mlxgpt.bench.shapes import architecture_of
from mlxgpt.device.machine import backend, memory_limit
from mlxgpt.device.timing import alternate
from mlxgpt.errors import MlxgptError
from mlxgpt.tokenizer import Tokenizer, load_tokenizer

HOST = "127.0.0.1"
CLIENTS = 8
PATIENCE_SECONDS = 600  # The first request on a GPU may compile its kernels.
SUBCOMMANDS = {"mlxgpt": "serve", "mlx_lm": "server"}
DEFAULT_MODELS = {"mlxgpt": "default", "mlx_lm": "default_model"}
AGENT_SHAPE, HISTORY_TOKENS = "Qwen3-4B", 20_000
_MESSAGE_TOKENS = 200  # Each message of an agent's history, and each new one.
_SHORT_MESSAGE_TOKENS = 20


def measure(quick: bool) -> Iterator[Measurement]:
    on_cpu = backend() == "cpu"
    shape = "SmolLM2-135M" if quick or on_cpu else "Qwen2.5-0.5B"
    tokens = (8 if quick else 16) if on_cpu else 128
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_random_model(Path(scratch, "model"), shape)
        note = UNLIKE_PRECISION * on_cpu
        yield from compare(folder, f"{shape} shape", tokens, 2 if quick else 5, note)
        if quick or on_cpu:
            work = Agents(CLIENTS, 400 if on_cpu else 2000, tokens, turns=1)
        else:
            shape, work = AGENT_SHAPE, Agents(CLIENTS, _history_that_fits(), tokens, turns=3)
            folder = write_random_model(Path(scratch, "large"), shape, bits=4)
        yield from compare_agents(folder, f"{shape} shape", work, _installed())


def _installed() -> list[str]:
    return [package for package in SUBCOMMANDS if importlib.util.find_spec(package)]


def _history_that_fits() -> int:
    shape = architecture_of(AGENT_SHAPE)
    token_bytes = 4 * shape.layers * shape.kv_heads * shape.head_dim
    return min(HISTORY_TOKENS, memory_limit() // (3 * CLIENTS * token_bytes) // 1000 * 1000)


def compare(folder: Path, name: str, tokens: int, repeats: int, note: str) -> Iterator[Measurement]:
    packages = _installed()
    with ExitStack() as stack:
        ports = {package: stack.enter_context(_running(package, folder)) for package in packages}
        loads = {
            (package, clients): _Load(port, DEFAULT_MODELS[package], clients, tokens)
            for package, port in ports.items()
            for clients in (1, CLIENTS)
        }
        # A second warm-up: requests arrive unevenly, so one round may miss a batch size.
        alternate({str(key): load.run for key, load in loads.items()}, repeats + 1)
    figures = {key: load.rates[2:] for key, load in loads.items()}
    peer = "mlx-lm" if "mlx_lm" in packages else None
    for clients, label in ((1, "1 client"), (CLIENTS, f"{CLIENTS} clients")):
        ours, theirs = figures["mlxgpt", clients], figures.get(("mlx_lm", clients), [])
        yield Measurement(f"Serve {label}, {name}", "tokens/s", ours, peer, theirs, note)
    together, alone = figures["mlxgpt", CLIENTS], figures["mlxgpt", 1]
    note = f"streamed chat, {tokens} tokens each at temperature 1, prompts included"
    yield Measurement(
        f"Serve {CLIENTS} clients, {name}", "tokens/s", together, "1 client", alone, note
    )


@dataclass
class _Load:
    port: int
    model: str
    clients: int
    tokens: int
    rates: list[float] = field(default_factory=list)

    def run(self) -> None:
        first = len(self.rates) * CLIENTS + 100 * self.clients  # No question is ever asked twice.
        with ThreadPoolExecutor(self.clients) as pool:
            start = time.perf_counter()
            written = sum(pool.map(self._ask, range(first, first + self.clients)))
            self.rates.append(written / (time.perf_counter() - start))

    def _ask(self, number: int) -> int:
        question = {"role": "user", "content": f"{number} why is the sea so salty"}
        return _chat(self.port, self.model, [question], self.tokens).written


class Agents(NamedTuple):
    clients: int
    history: int  # Tokens.
    tokens: int  # In each answer.
    turns: int  # Timed ones, for each client.


def compare_agents(
    folder: Path, name: str, work: Agents, packages: Sequence[str]
) -> Iterator[Measurement]:
    """One server after the other, since each needs most of the memory."""
    mx.clear_cache()
    ours, *others = (_run_agents(package, folder, work) for package in packages)
    peer, theirs = ("mlx-lm", others[0]) if others else (None, _Figures())
    label = f"{work.history:,} tokens of history, {name}"
    for size, warm in ours.warm.items():
        first_token = f"First token after {size} new tokens and {label}"
        yield Measurement(first_token, "s", warm, "cold", ours.cold)
        if peer:
            yield Measurement(f"{first_token}, beside {peer}", "s", warm, peer, theirs.warm[size])
    note = (
        f"each turn adds {_MESSAGE_TOKENS} tokens and gets {work.tokens}; "
        f"{statistics.median(ours.computed):,.0f} prompt tokens computed a turn"
    )
    label = f"Serve {work.clients} agents, {label}"
    yield Measurement(label, "tokens/s", ours.rates, peer, theirs.rates, note)


@dataclass
class _Figures:
    cold: list[float] = field(default_factory=list)  # Seconds to the first token.
    warm: dict[int, list[float]] = field(default_factory=dict)  # By the new message's tokens.
    rates: list[float] = field(default_factory=list)
    computed: list[int] = field(default_factory=list)  # Prompt tokens, in each timed turn.


def _run_agents(package: str, folder: Path, work: Agents) -> _Figures:
    # mlx-lm's cache gets room for every conversation, in as much memory as ours takes.
    room = ["--prompt-cache-size", str(4 * work.clients)]
    room += ["--prompt-cache-bytes", str(2 * memory_limit() // 3)]
    figures, tokenizer, began = _Figures(), load_tokenizer(folder), time.perf_counter()

    def report(what: str, values: Sequence[float]) -> None:
        shown = " ".join(f"{value:.4g}" for value in values)
        print(f"{package}, at {time.perf_counter() - began:.0f} s: {what} {shown}", file=sys.stderr)

    with (
        _running(package, folder, room if package == "mlx_lm" else ()) as port,
        ThreadPoolExecutor(work.clients) as pool,
    ):
        agents = [
            _Agent(port, DEFAULT_MODELS[package], tokenizer, seed, work.history)
            for seed in range(work.clients)
        ]
        for agent in agents:
            cold = agent.take_turn(4).first_token
            sizes = (_MESSAGE_TOKENS, _SHORT_MESSAGE_TOKENS)
            warm = {size: agent.take_turn(4, size).first_token for size in sizes}
            report(f"first token, cold and after {sizes} new tokens:", [cold, *warm.values()])
            if agent is not agents[0]:  # The first has compiled the kernels.
                figures.cold.append(cold)
                for size, seconds in warm.items():
                    figures.warm.setdefault(size, []).append(seconds)
        # The first round compiles each size of batch.
        for tokens in (max(work.tokens // 4, 1), *[work.tokens] * work.turns):
            start = time.perf_counter()
            answers = list(pool.map(_Agent.take_turn, agents, [tokens] * len(agents)))
            rate = sum(one.written for one in answers) / (time.perf_counter() - start)
            figures.rates.append(rate)
            figures.computed += (computed := [one.computed for one in answers])
            report("tokens/s, and prompt tokens computed:", [rate, *computed])
    del figures.rates[0], figures.computed[: work.clients]
    return figures


class _Agent:
    """A conversation of random words, which shares nothing with the others."""

    def __init__(self, port: int, model: str, tokenizer: Tokenizer, seed: int, history: int):
        self._port, self._model, self._tokenizer = port, model, tokenizer
        self._random = random.Random(seed)
        pairs = history // (2 * _MESSAGE_TOKENS)
        self._messages = [self._message(role) for role in ("user", "assistant") * pairs]

    def take_turn(self, tokens: int, message_tokens: int = _MESSAGE_TOKENS) -> "_Answer":
        self._messages.append(self._message("user", message_tokens))
        answer = _chat(self._port, self._model, self._messages, tokens)
        self._messages.append({"role": "assistant", "content": answer.text})
        return answer

    def _message(self, role: str, tokens: int = _MESSAGE_TOKENS) -> dict[str, str]:
        def words(count: int) -> str:
            letters = (self._random.choices(string.ascii_lowercase, k=5) for _ in range(count))
            return " ".join(map("".join, letters))

        framing = len(self._tokenizer.encode(f"<|im_start|>{role}\n<|im_end|>\n"))
        ids = self._tokenizer.encode(words(tokens))[: tokens - framing]
        return {"role": role, "content": self._tokenizer.decode(ids)}


class _Answer(NamedTuple):
    text: str
    first_token: float  # Seconds.
    written: int
    computed: int  # Of the prompt's tokens.


def _chat(port: int, model: str, messages: Sequence[dict[str, str]], tokens: int) -> _Answer:
    body = {
        "model": model,
        "messages": messages,
        "max_tokens": tokens,
        # Greedy random weights repeat themselves, which would flatter prompt lookup.
        "temperature": 1.0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    text, first_token, usage, line = "", 0.0, None, b""
    content, headers = json.dumps(body), {"Content-Type": "application/json"}
    with closing(http.client.HTTPConnection(HOST, port, PATIENCE_SECONDS)) as connection:
        start = time.perf_counter()
        connection.request("POST", "/v1/chat/completions", content, headers)
        for line in connection.getresponse():
            chunk = json.loads(line[6:]) if line.startswith(b"data: {") else {}
            if "error" in chunk:
                break
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices", ()):
                text += choice["delta"].get("content") or ""
                if not first_token and (text or choice["finish_reason"]):
                    first_token = time.perf_counter() - start
    if not usage:
        raise MlxgptError(f"a request failed: {line[-300:].decode(errors='replace')}")
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    return _Answer(text, first_token, usage["completion_tokens"], usage["prompt_tokens"] - cached)


@contextmanager
def _running(package: str, folder: Path, more_flags: Sequence[str] = ()) -> Iterator[int]:
    """A server in a process of its own, as users run it, and its port."""
    with socket.create_server((HOST, 0)) as spare:
        port = spare.getsockname()[1]
    flags = ["--model", str(folder), "--host", HOST, "--port", str(port), *more_flags]
    command = [sys.executable, "-m", package, SUBCOMMANDS[package], *flags]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "MLXGPT_API_KEY": ""}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            if not _comes_up(process, port):
                raise MlxgptError("it did not start")
            yield port
        except (MlxgptError, OSError, http.client.HTTPException) as error:
            log.seek(0)
            last_words = log.read()[-500:].decode(errors="replace")
            raise MlxgptError(f"{package}: {error}. Its log ends: {last_words}") from None
        finally:
            process.kill()


def _comes_up(process: subprocess.Popen[bytes], port: int) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        connection = http.client.HTTPConnection(HOST, port, PATIENCE_SECONDS)
        with closing(connection), suppress(ConnectionError):
            connection.request("GET", "/")  # Any answer will do.
            connection.getresponse()
            return True
        time.sleep(0.1)
    return False


def _one_side() -> None:
    parser = argparse.ArgumentParser(description="Agents with long histories, on one server.")
    parser.add_argument("package", choices=SUBCOMMANDS)
    parser.add_argument("--shape", default=AGENT_SHAPE)
    parser.add_argument("--folder", type=Path, help="Keeps the model, for the other side's run.")
    for name, default in Agents(CLIENTS, HISTORY_TOKENS, tokens=128, turns=3)._asdict().items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    work = Agents(*(getattr(given, name) for name in Agents._fields))
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.folder or Path(scratch, "model")
        if not (folder / "tokenizer_config.json").exists():  # It is written last.
            write_random_model(folder, given.shape, bits=4)
        for row in compare_agents(folder, f"{given.shape} shape", work, [given.package]):
            print(json.dumps({"server": given.package, **row.report()}))


if __name__ == "__main__":
    _one_side()
