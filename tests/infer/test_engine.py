import random
from unittest import mock

import mlx.core as mx
import pytest
from support.infer import (
    SHAPES,
    assert_greedy,
    bundle_of,
    random_ids,
    reciting_model,
    tiny_model,
    tiny_network,
)
from support.kernels import ON_GPU

from mlxgpt.bench.dispatches import count_dispatches
from mlxgpt.errors import InputError, MlxgptError
from mlxgpt.infer.api import Model
from mlxgpt.infer.mlx_thread import MLX_THREAD
from mlxgpt.infer.results import Completion
from mlxgpt.infer.runner import CachedRunner
from mlxgpt.model.adapter import Adapter
from mlxgpt.model.lora import new_adapter
from mlxgpt.model.projections import projections


def start(model, prompt, **options):
    events = []
    request = model.request(prompt, events.append, **options)
    model.engine.submit(request)
    return request, events


def finish(model):
    while model.engine.busy:
        model.engine.step()


def spy(monkeypatch, method):
    """The ids given to each call of a runner's method."""
    calls, original = [], getattr(CachedRunner, method)

    def recording(self, cache, ids):
        calls.append(ids)
        return original(self, cache, ids)

    monkeypatch.setattr(CachedRunner, method, recording)
    return calls


def strong_adapter(network, seed):
    blank = new_adapter(list(projections(network).values())[1:5], rank=2, alpha=8, seed=seed)
    key = mx.random.key(seed)
    factors = blank.factors.items()
    return Adapter(
        {n: one._replace(b=mx.random.normal(one.b.shape, key=key)) for n, one in factors}
    )


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_requests_that_come_and_go_get_what_they_would_alone(exact, any_backend, seed, shape):
    dice = random.Random(seed)
    model, runs = tiny_model(shape, context=48), []
    for number in range(14):
        prompt = random_ids(dice.randint(1, 48), seed=number % 4)
        options = {"seed": number, "max_tokens": dice.randint(1, 30)}
        options |= dice.choice([{"temperature": 0}, {"top_k": 7}, {"top_p": 0.6}, {"min_p": 0.1}])
        options |= dice.choice([{}, {"repetition_penalty": 1.4}, {"top_logprobs": 2}])
        runs.append((prompt, options, *start(model, prompt, **options)))
        for _ in range(dice.randint(0, 6)):
            model.engine.step()
        if number % 5 == 4:
            dice.choice(runs)[2].cancel()
    finish(model)
    for prompt, options, _, (*tokens, done) in runs:
        alone = tiny_model(shape, context=48).complete(prompt, lookup=False, **options).token_ids
        expected = alone[: len(tokens)] if done.finish_reason == "cancelled" else alone
        assert [token.id for token in tokens] == done.token_ids == expected


def test_a_batch_shares_its_steps(any_backend, monkeypatch):
    steps = spy(monkeypatch, "logits")
    model, prompts = tiny_model(), [random_ids(length, length) for length in (3, 300, 9, 1, 40)]
    done = model.complete_batch(prompts, temperature=0, max_tokens=30)
    assert len(steps) <= 33
    for prompt, completion in zip(prompts, done, strict=True):
        assert_greedy(model.bundle.network, prompt, completion.token_ids)


def test_more_prompts_than_rows_come_back_in_order():
    texts = reciting_model("abcdefg").generate_batch(list("abcdefg") * 6, max_tokens=1, top_k=1)
    assert texts == list("bcdefga") * 6


def test_a_shared_prefix_is_computed_once(any_backend, monkeypatch):
    chunks = spy(monkeypatch, "read")
    model, prefix = tiny_model(), random_ids(530)
    prompts = [[*prefix, 201 + number, 30, 31] for number in range(4)]
    done = model.complete_batch(prompts, temperature=0, max_tokens=4)
    assert [completion.cached_tokens for completion in done] == [0, 530, 530, 530]
    assert sum(map(len, chunks)) == 530 + 4 * 2
    for prompt, completion in zip(prompts, done, strict=True):
        assert_greedy(model.bundle.network, prompt, completion.token_ids)


def test_cancelling_while_a_long_prompt_is_read(monkeypatch):
    chunks = spy(monkeypatch, "read")
    model = tiny_model(context=2000)
    request, events = start(model, random_ids(1900))
    model.engine.step()
    request.cancel()
    finish(model)
    assert [event.finish_reason for event in events] == ["cancelled"]
    assert len(chunks) == 1


def test_an_abandoned_stream_stops():
    model = tiny_model()
    pieces = model.stream("a", max_tokens=10**6, seed=0)
    next(pieces)
    pieces.close()
    for _ in range(2):  # The first may be answered before the step that drops it.
        MLX_THREAD.flush()
    assert not MLX_THREAD.call(lambda: model.engine.busy)


@pytest.mark.parametrize("method", ["read", "logits"])
@pytest.mark.parametrize(
    ("failure", "reported"),
    [
        (RuntimeError("[metal::malloc] no room"), MlxgptError),
        (ZeroDivisionError(), ZeroDivisionError),
    ],
)
def test_the_engine_recovers_from_a_failure(monkeypatch, method, failure, reported):
    def fail(*_):
        raise failure

    model, prompt = tiny_model(), random_ids(9)
    with monkeypatch.context() as patch:
        patch.setattr(CachedRunner, method, fail)
        with pytest.raises(reported):
            model.generate(prompt)
    answer = model.complete(prompt, temperature=0, max_tokens=5).token_ids
    assert_greedy(model.bundle.network, prompt, answer)


def test_memory_is_flat_over_many_requests():
    model, used = tiny_model(), []
    for turn in range(4):
        prompts = [random_ids(5 + number, 100 * turn + number) for number in range(40)]
        model.generate_batch(prompts, max_tokens=3)
        mx.synchronize()
        used.append(mx.get_active_memory())
    assert used[-1] <= used[0] * 1.05


def test_each_request_has_its_own_adapter(any_backend):
    model, prompt = tiny_model(), random_ids(12)
    for seed, name in enumerate(["one", "two"]):
        model.adapters.add(name, strong_adapter(model.bundle.network, seed))
    model.adapters.attach("two")
    choices = [None, "one", "two", True]
    runs = [start(model, prompt, adapter=name, top_k=1, max_tokens=10)[1] for name in choices]
    finish(model)
    assert model.adapters.active == "two"
    answers = [events[-1].token_ids for events in runs]
    assert len({tuple(answer) for answer in answers}) == 3
    for name, answer in zip([None, "one", "two", "two"], answers, strict=True):
        model.adapters.attach(name) if name else model.adapters.detach()
        assert_greedy(model.bundle.network, prompt, answer)
        assert_greedy(
            model.bundle.network, prompt, model.complete(prompt, top_k=1, max_tokens=5).token_ids
        )


def test_lookup_takes_few_steps_when_the_answer_quotes(any_backend, monkeypatch):
    steps = spy(monkeypatch, "logits")
    text = "abcdefghijklmnopqrstuvwxyz"
    done = reciting_model(text).complete(text * 2, temperature=0, max_tokens=104)
    assert done.text == text * 4
    assert len(steps) < 16
    assert done.drafted_tokens > 85


def test_lookup_adds_no_work_when_nothing_repeats(monkeypatch):
    steps = spy(monkeypatch, "logits")
    tiny_model().generate(random_ids(200), top_k=40, seed=0, max_tokens=100)
    assert [ids.shape for ids in steps] == [(1, 1)] * 100


@pytest.mark.parametrize(("seed", "penalty"), [(0, 0), (1, 0), (2, 0.2), (3, -0.2)])
def test_lookup_changes_no_token_even_when_it_guesses_wrong(exact, any_backend, seed, penalty):
    model = reciting_model("abcdefgh", context=70)
    options = {
        "temperature": 3.7,
        "frequency_penalty": penalty,
        "seed": seed,
        "max_tokens": 150,
        "logit_bias": {0: -100, 1: -100, 2: -100},
    }
    guessed = model.complete("abcdefgh" * 3, **options)
    assert 0 < guessed.drafted_tokens < len(guessed.token_ids)
    assert guessed.token_ids == model.complete("abcdefgh" * 3, lookup=False, **options).token_ids


@pytest.mark.parametrize("temperature", [0, 0.3])
@pytest.mark.parametrize("draft_seed", [0, 1])
def test_a_draft_model_changes_no_token(exact, any_backend, temperature, draft_seed):
    prompt, options = random_ids(20), {"temperature": temperature, "seed": 5, "max_tokens": 50}
    main, draft = tiny_network("gemma", context=60), tiny_network("gemma", draft_seed)
    drafted = Model(bundle_of(main), bundle_of(draft)).complete(prompt, **options)
    assert drafted.token_ids == Model(bundle_of(main)).complete(prompt, **options).token_ids
    assert (drafted.drafted_tokens > 15) == (draft_seed == 0)


def test_a_draft_model_needs_the_same_tokenizer():
    from mlxgpt.tokenizer import train_tokenizer

    other = bundle_of(tiny_network())
    other.tokenizer = train_tokenizer("char", ["é图"], 400)
    with pytest.raises(InputError, match="tokenizers differ"):
        Model(bundle_of(tiny_network()), other)


def test_each_request_ends_exactly_once():
    model = reciting_model("abc", ends=True)
    request, events = start(model, "a", stop="c", max_tokens=2, temperature=0)
    finish(model)
    request.cancel()
    model.engine.step()
    assert [isinstance(event, Completion) for event in events] == [False, False, True]


def test_a_long_prompt_waits_if_it_would_swell_the_whole_batch(monkeypatch):
    steps = spy(monkeypatch, "logits")
    model = tiny_model(context=2000)
    model.engine._cache_budget = 4 * 256 * 2 * 2 * 2 * 8 * 4  # Four short rows in float32.
    prompts = [random_ids(5), random_ids(6), random_ids(7), random_ids(1500)]
    done = model.complete_batch(prompts, temperature=0, max_tokens=12, lookup=False)
    assert [ids.shape[0] for ids in steps[-12:]] == [1] * 12
    assert steps[0].shape[0] >= 3
    assert_greedy(model.bundle.network, prompts[-1], done[-1].token_ids)


def test_a_step_writes_into_the_cache_and_does_not_copy_it(any_backend):
    runner = tiny_model(layers=1, head_dim=64, context=9000).engine.runner()
    cache = runner.new_cache()
    cache.advance(8000, {})
    for _ in range(2):  # The first step allocates and compiles.
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(runner.logits(cache, mx.array([[5]])), cache.arrays)
    assert mx.get_peak_memory() - before < cache.arrays[0].nbytes / 2


@pytest.mark.skipif(ON_GPU, reason="On a GPU, so short a step races the thread that frees buffers")
@pytest.mark.parametrize("layers", [1, 2])
def test_running_ahead_does_not_copy_the_cache(any_backend, layers):
    """So few layers that MLX would queue a whole step while the last still reads the cache."""
    runner = tiny_model(layers=layers, head_dim=64, context=40_000).engine.runner()
    cache, ids = runner.new_cache(), mx.array([[5]])
    cache.advance(32_000, {})
    for steps in (1, 6):  # The first step allocates and compiles.
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        for _ in range(steps):
            ids = runner.logits(cache, ids).argmax(axis=-1)
            mx.async_eval(ids)
        mx.synchronize()
    assert mx.get_peak_memory() - before < cache.arrays[0].nbytes / 2


def test_a_step_starts_with_half_its_layers_and_survives_a_failed_start(monkeypatch):
    monkeypatch.setattr("mlxgpt.infer.runner.backend", lambda: "metal")
    runner, ids = tiny_model(layers=4).engine.runner(), mx.array([[5]])
    wanted, _ = runner.lazy_step(runner.new_cache(), ids)
    with mock.patch.object(mx, "async_eval", side_effect=MemoryError), pytest.raises(MemoryError):
        runner.logits(failed := runner.new_cache(), ids)
    found = runner.logits(cache := runner.new_cache(), ids)
    is_lazy = [count_dispatches(layer.arrays) > 0 for layer in cache.layers]
    assert is_lazy == [False, False, True, True]
    assert count_dispatches(failed.layers[0].arrays) > 0
    assert mx.array_equal(found, wanted)


def test_one_requests_nans_do_not_reach_the_next(any_backend):
    model, prefix = tiny_model(), random_ids(20)
    model.bundle.network.embedding.weight[210] = mx.nan
    mx.eval(model.bundle.network.state)
    with pytest.raises(MlxgptError, match="NaN"):
        model.generate([*prefix, 30, 31, 32, 33, 210, 30])
    answer = model.complete([*prefix, 40], temperature=0, max_tokens=2).token_ids
    assert_greedy(model.bundle.network, [*prefix, 40], answer)


def test_one_requests_nans_do_not_reach_the_row_that_takes_its_place(any_backend):
    model, prompt = tiny_model(), random_ids(3)
    model.bundle.network.embedding.weight[210] = mx.nan
    mx.eval(model.bundle.network.state)
    start(model, random_ids(40), max_tokens=20, temperature=0)
    _, failed = start(model, [*random_ids(20, 1), 210], max_tokens=20)
    while not failed:
        model.engine.step()
    _, events = start(model, prompt, max_tokens=5, temperature=0)
    finish(model)
    assert_greedy(model.bundle.network, prompt, events[-1].token_ids)


def test_a_cache_too_large_to_keep_twice_is_still_reused(monkeypatch):
    monkeypatch.setattr("mlxgpt.infer.engine.memory_limit", lambda: 1000)
    model, prompt = tiny_model(), random_ids(30)
    for cached in (0, 29, 29):
        done = model.complete(prompt, temperature=0, max_tokens=3)
        assert done.cached_tokens == cached
        assert_greedy(model.bundle.network, prompt, done.token_ids)


def test_beam_search_shares_remembered_prompts_and_refuses_nans(any_backend):
    model, prompt = tiny_model(), random_ids(20)
    model.bundle.network.embedding.weight[210] = mx.nan
    mx.eval(model.bundle.network.state)
    first, again = (model.beam_search(prompt, beams=1, max_tokens=2)[0] for _ in range(2))
    done = model.complete(prompt, temperature=0, max_tokens=2)
    assert done.cached_tokens == 19 and first.token_ids == again.token_ids == done.token_ids
    with pytest.raises(MlxgptError, match="NaN"):
        model.beam_search([*prompt, 30, 31, 32, 33, 210, 30], max_tokens=2)
    answer = model.complete([*prompt, 40], temperature=0, max_tokens=2).token_ids
    assert_greedy(model.bundle.network, [*prompt, 40], answer)


def test_a_processor_that_follows_the_text_sees_each_token_in_time(any_backend, monkeypatch):
    class CountingUp:
        follows_text = True

        def __init__(self, request, vocabulary):
            self.next = 40

        @classmethod
        def apply(cls, rows, logits, drafts):
            wanted = mx.array([row.next for row in rows])[:, None, None]
            return mx.where(mx.arange(logits.shape[-1]) == wanted, logits, -mx.inf)

        def accepted(self, token):
            self.next = token + 1

    monkeypatch.setattr("mlxgpt.infer.processors.PROCESSORS", [(lambda _: True, CountingUp)])
    done = tiny_model().complete_batch([random_ids(5), random_ids(9)], max_tokens=6)
    assert [one.token_ids for one in done] == [[40, 41, 42, 43, 44, 45]] * 2
