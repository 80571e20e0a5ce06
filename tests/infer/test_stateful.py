"""Models that run through mlx-lm's classes, one of them recurrent."""

import mlx.core as mx
import pytest
from support.finetune import write_foreign_model
from support.infer import random_ids

import mlxgpt


@pytest.fixture(params=["mamba", "gemma2"])
def pair(exact, request, tmp_path):
    theirs = write_foreign_model(tmp_path, request.param)
    return mlxgpt.load(tmp_path, dtype="float32"), theirs


def greedy(theirs, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(theirs(mx.array([ids]))[0, -1].argmax().item())
    return ids[len(prompt) :]


def test_a_batch_with_shared_prefixes_leaks_no_state(pair):
    ours, theirs = pair
    shared = random_ids(12)
    prompts = [shared, shared[:5], [*shared, 30, 31], [40], shared, [*shared[:8], 50]]
    for prompt, done in zip(
        prompts, ours.complete_batch(prompts, temperature=0, max_tokens=6), strict=True
    ):
        assert done.token_ids == greedy(theirs, prompt, 6)


def test_a_longer_text_resumes_from_the_kept_state(pair):
    ours, theirs = pair
    prompt = random_ids(9)
    longer = [*prompt, *ours.complete(prompt, temperature=0, max_tokens=5).token_ids, 30, 31]
    done = ours.complete(longer, temperature=0, max_tokens=5)
    assert done.cached_tokens >= 13
    assert done.token_ids == greedy(theirs, longer, 5)


def test_beams_do_not_share_a_state(pair):
    ours, theirs = pair
    prompt = random_ids(6)
    for beam in ours.beam_search(prompt, beams=3, max_tokens=4):
        logits = theirs(mx.array([prompt + beam.token_ids]))[0, 5:-1]
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        expected = logprobs[mx.arange(4), mx.array(beam.token_ids)].sum().item()
        assert beam.logprob == pytest.approx(expected, abs=1e-3)
