"""Many clients, clients that leave, and a server that runs for long or is stopped."""

import gc
import http.client
import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import mlx.core as mx
import openai
import pytest
from support.command import MLXGPT
from support.finetune import TINY, random_adapter
from support.infer import reciting_model, tiny_model
from support.server import model_paused, on_model, running, watch_submissions

import mlxgpt
from mlxgpt import limits
from mlxgpt.bench.models import write_random_model
from mlxgpt.infer.engine import Engine
from mlxgpt.store.adapters import save_adapter

ENDLESS = {"prompt": "a", "temperature": 0, "max_tokens": limits.MAX_ANSWER_TOKENS}


@pytest.fixture(scope="module")
def endless():
    with running(lambda: reciting_model("abc")) as server:
        yield server


def post(server, body):
    """Sends a request without waiting for its response."""
    connection = http.client.HTTPConnection("127.0.0.1", server.http.base_url.port, timeout=120)
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


def test_concurrent_requests_share_steps_and_keep_their_own_answers(server, monkeypatch):
    def ask(number):
        prompt = "question " * number + str(number)
        options = {"model": "tiny", "temperature": 0, "max_tokens": 10}
        return server.client.completions.create(prompt=prompt, **options).choices[0].text

    alone = [ask(number) for number in range(8)]
    submitted, _ = watch_submissions(server, monkeypatch)
    steps, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: steps.append(1) or step(engine))
    with ThreadPoolExecutor(8) as pool:
        with model_paused(server):
            together = pool.map(ask, range(8))
            for _ in range(8):
                submitted.get(timeout=60)
        same = sum(a == b for a, b in zip(alone, together, strict=True))
    assert same == 8 if mx.default_device() == mx.cpu else same >= 6  # A GPU rounds by batch size.
    assert len(steps) < 25


def test_a_shared_prefix_is_computed_once(client):
    def cached(question):
        messages = [
            {"role": "system", "content": "Rules. " * 40},
            {"role": "user", "content": question},
        ]
        reply = client.chat.completions.create(model="tiny", messages=messages, max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert cached("one") < 5
    assert cached("two") >= 280


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(endless, monkeypatch, stream):
    submitted, ended = watch_submissions(endless, monkeypatch)
    connection = post(endless, ENDLESS | {"stream": stream, "n": 2})
    submitted.get(timeout=60)
    if stream:
        assert connection.getresponse().readline().startswith(b"data: ")
    connection.close()
    assert [ended.get(timeout=60).finish_reason for _ in range(2)] == ["cancelled"] * 2


def test_a_client_that_leaves_the_queue_costs_nothing(endless, monkeypatch):
    submitted, ended = watch_submissions(endless, monkeypatch)
    with model_paused(endless):
        connection = post(endless, ENDLESS | {"stream": True})
        request = submitted.get(timeout=60)
        connection.close()
        for _ in range(6000):
            if not request.cancelled:
                time.sleep(0.01)
    assert ended.get(timeout=60).token_ids == []


def test_a_full_queue_says_so_and_recovers(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SERVER_REQUESTS", 2)
    with running(tiny_model) as server:
        submitted, _ = watch_submissions(server, monkeypatch)
        with model_paused(server):
            waiting = [post(server, {"prompt": "a", "max_tokens": 1}) for _ in range(2)]
            submitted.get(timeout=60), submitted.get(timeout=60)
            with pytest.raises(openai.RateLimitError) as failure:
                server.client.embeddings.create(model="tiny", input="a")
        assert failure.value.response.headers["retry-after"] == "1"
        assert [connection.getresponse().status for connection in waiting] == [200, 200]
        assert server.http.post("/completions", json={"max_tokens": 1}).status_code == 200


def test_stopping_the_server_ends_a_stream_with_an_error():
    with running(lambda: reciting_model("abc")) as server:
        stream = server.client.completions.create(model="tiny", stream=True, **ENDLESS)
        server.should_exit = True
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


def test_memory_is_flat_over_5000_requests():
    def held_after(numbers):
        for number in numbers:
            path = "/v1/embeddings" if number % 25 == 0 else "/v1/completions"
            text = f"{number} " + "x" * (number % 20)
            body = {"prompt": text, "input": text, "stream": number % 2 == 0, "seed": number}
            body |= {"max_tokens": int(number % 5 == 0), "top_p": 2 if number % 7 == 0 else 1}
            connection.request("POST", path, json.dumps(body))
            response = connection.getresponse()
            assert response.read()
            assert response.status in (200, 400)
        arrays = on_model(server, lambda _: mx.get_active_memory())
        gc.collect()
        return sys.getallocatedblocks(), arrays

    with running(lambda: tiny_model(layers=1)) as server:
        connection = http.client.HTTPConnection("127.0.0.1", server.http.base_url.port)
        (blocks, arrays), later = held_after(range(1000)), held_after(range(1000, 5000))
        connection.close()
    assert later[0] - blocks < 2000  # One object kept for each request would be 4,000.
    assert later[1] - arrays < 10**6


def test_the_command_serves_a_folder_with_adapters_until_interrupted(tmp_path):
    model = mlxgpt.load(write_random_model(tmp_path / "base", TINY))
    model.adapters.add("poet", random_adapter(model.bundle.network))
    model.adapters.attach("poet")
    save_adapter(model.bundle, tmp_path / "poet", "mlx")
    command = [*MLXGPT, "serve", tmp_path / "base", "--port", "0", "--adapters", tmp_path / "poet"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(
                found[0] for line in process.stderr if (found := re.search(r"http\S+", line))
            )
            listed = httpx2.get(f"{url}/models", trust_env=False, timeout=120).json()["data"]
            assert [entry["id"] for entry in listed] == ["base", "base:base", "base:poet"]
            as_typed = httpx2.get(f"{url}/models/{tmp_path / 'base'}", trust_env=False, timeout=120)
            assert as_typed.json()["id"] == "base"
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
