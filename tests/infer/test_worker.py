import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.infer import assert_greedy, random_ids, reciting_model, tiny_model, tiny_network

from mlxgpt.errors import InputError, MlxgptError
from mlxgpt.infer.results import Token
from mlxgpt.infer.worker import Busy, Worker

ENDLESS = {"max_tokens": 10**9, "temperature": 0}


class Events:
    """A request's tokens and then its completion, as a blocking iterator."""

    def __init__(self, worker, prompt, **options):
        self.inbox = queue.SimpleQueue()
        self.cancel = worker.submit(prompt, self.inbox.put, **options).cancel

    def __iter__(self):
        while isinstance(event := self.inbox.get(), Token):
            yield event
        if isinstance(event, Exception):
            raise event
        yield event


@pytest.fixture
def reciter():
    with Worker(lambda: reciting_model("abc"), most_requests=2) as worker:
        yield worker


def test_many_threads_share_one_model():
    prompts = [random_ids(3 + number, number) for number in range(8)]
    with Worker(tiny_model) as worker, ThreadPoolExecutor(8) as pool:
        ask = lambda prompt: list(Events(worker, prompt, temperature=0, max_tokens=12))[-1]  # noqa: E731
        answers = list(pool.map(ask, prompts))
    for prompt, done in zip(prompts, answers, strict=True):
        assert_greedy(tiny_network(), prompt, done.token_ids)


def test_cancelling_ends_with_the_text_so_far(reciter):
    events, seen = Events(reciter, "a", **ENDLESS), []
    for event in events:
        seen.append(event)
        events.cancel()
    assert seen[-1].finish_reason == "cancelled"
    assert seen[-1].text == "".join(token.text for token in seen[:-1])


def test_the_queue_is_bounded_and_frees_up(reciter):
    running = [Events(reciter, "a", **ENDLESS) for _ in range(2)]
    with pytest.raises(Busy):
        Events(reciter, "a")
    running[0].cancel()
    assert list(running[0])[-1].finish_reason == "cancelled"
    assert list(Events(reciter, "a", max_tokens=2, temperature=0))[-1].text == "bc"


def test_calls_run_while_text_is_generated_and_report_their_errors(reciter):
    Events(reciter, "a", **ENDLESS)
    assert reciter.call(lambda model: model.inspect("ab").next.alternatives[0].text).result() == "c"
    with pytest.raises(InputError):
        reciter.call(lambda model: model.logits([])).result()
    with pytest.raises(InputError, match="no adapter"):
        list(Events(reciter, "a", adapter="absent"))


def test_a_failing_listener_hurts_no_other_request(reciter):
    heard = threading.Event()

    def listener(_):
        heard.set()
        raise ConnectionError

    other = Events(reciter, "a", max_tokens=300, temperature=0)
    reciter.submit("a", listener, **ENDLESS)
    assert list(other)[-1].text == "bca" * 100
    assert heard.wait(30)


def test_closing_ends_every_request(reciter):
    events = Events(reciter, "a", **ENDLESS)
    reciter.close()
    assert list(events)[-1].finish_reason == "cancelled"
    with pytest.raises(MlxgptError, match="closed"):
        Events(reciter, "a")


def test_a_model_that_cannot_open_says_why(tmp_path):
    import mlxgpt

    with pytest.raises(InputError, match=tmp_path.name):
        Worker(lambda: mlxgpt.load(tmp_path))
